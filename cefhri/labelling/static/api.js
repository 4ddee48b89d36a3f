/** @file The client of the cell's HTTP API. */

/**
 * A clip, as the API sends it.
 *
 * @typedef {object} Clip
 * @property {number} id
 * @property {number} revision - Changes when forgotten frames are cut out of the video.
 * @property {number} recorded_at - Seconds since 1970.
 * @property {number} start_s - Where the clip starts in its video file, after the model's context frames.
 * @property {number} end_s - Where it ends in that file.
 * @property {"people" | "frame"} framing - Whether the video has one person's crops or whole frames.
 * @property {?string} answer - The operator's annotation: an action id, "" if skipped, or null if there is none.
 * @property {?string} model_label - The action id of its pseudo-label.
 * @property {?string} suggestion - The action id to suggest.
 * @property {boolean} [isUnplayable] - Set by the page if the video cannot be loaded.
 */

/**
 * Left, top, right and bottom, as fractions of the camera's frame.
 *
 * @typedef {[number, number, number, number]} Region
 */

/**
 * The positions of a clip of crops, with one region for each frame of its video file.
 *
 * @typedef {object} Geometry
 * @property {Region[]} windows - The part of the camera's frame that each crop shows.
 * @property {Region[]} boxes - The person.
 * @property {number} rate_hz - The file's frame rate.
 */

/**
 * A compare-and-set of a clip's annotation: the one that the operator saw, and the new one.
 *
 * @typedef {[?string, string]} AnnotationEdit
 */

/**
 * @typedef {object} EditResult
 * @property {?string} token - The undo token, or null if nothing changed.
 * @property {number[]} passed - The ids of the clips that were annotated elsewhere or removed, and so not changed.
 */

const REQUEST_TIMEOUT_MS = 60000;

/** The cell responded with an error status, as opposed to not responding. */
export class HttpError extends Error {}

/**
 * Send a request to the API, and go to the login page if the session has expired.
 *
 * @param {string} path - Relative to /api/.
 * @param {RequestInit} [options]
 * @returns {Promise<Response>} Rejects with an HttpError for an error status, or an Error if there is no response.
 */
export async function sendRequest(path, options = {}) {
  let response;
  try {
    response = await fetch(`/api/${path}`, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS), ...options });
  } catch {
    throw new Error("The cell does not answer. Check that it is running, and try again.");
  }
  if (response.status === 401) location.assign("/login");
  if (!response.ok) throw new HttpError(await response.text());
  return response;
}

/**
 * Post `body` as JSON, and return the parsed response.
 *
 * @param {string} path - Relative to /api/.
 * @param {object} body
 * @returns {Promise<object>}
 */
export async function postJson(path, body) {
  const headers = { "Content-Type": "application/json" };
  const response = await sendRequest(path, { method: "POST", headers, body: JSON.stringify(body) });
  return response.json();
}

/**
 * @param {number} clipId - A clip whose framing is "people".
 * @returns {Promise<Geometry>}
 */
export async function fetchGeometry(clipId) {
  const response = await sendRequest(`geometry?clip=${clipId}`);
  return response.json();
}

/**
 * Fetch a list of clips, and the number of labelled clips of each action.
 *
 * @param {{view?: string, count: number, before?: number, action?: string}} query
 * @returns {Promise<{clips: Clip[], labelled: Object<string, number>}>}
 */
export async function fetchClips(query) {
  const response = await sendRequest(`clips?${new URLSearchParams(query)}`);
  return response.json();
}

/**
 * @param {number[]} clipIds
 * @returns {Promise<Object<number, number>>} The revision of each of those clips that still exists, by id.
 */
export async function fetchRevisions(clipIds) {
  const response = await sendRequest(`revisions?${new URLSearchParams(clipIds.map((id) => ["clip", id]))}`);
  return response.json();
}
