/** @file Looping video players in an LRU cache, so that the next clip is loaded before it is shown. */

/** @import { Clip } from "./api.js" */

import { fetchGeometry, fetchRevisions, sendRequest } from "./api.js";
import { createDiv, getActionName } from "./dom.js";
import { PersonOverlay } from "./person-overlay.js";

/**
 * @typedef {object} Player
 * @property {HTMLElement} element - Contains the video and any box over it.
 * @property {HTMLVideoElement} video
 * @property {PersonOverlay} [overlay] - Only for a clip of crops.
 * @property {number} revision - That of the clip when its video was requested.
 * @property {number} loopStartS
 * @property {number} loopEndS
 * @property {Promise<unknown>} ready - Resolves at the first frame, and rejects if the video cannot be played.
 */

/** Added to a frame's time, so that rounding does not select the frame before it. */
export const SEEK_MARGIN_S = 0.001;
const MAX_CACHED_PLAYER_COUNT = 40;
const LOOP_CHECK_INTERVAL_MS = 40;
/** Half of that interval: a loop restarts at the check that is nearest to its end. */
const LOOP_END_MARGIN_S = 0.02;

/** @type {Map<number, Player>} By clip id, the least recently used first. */
const players = new Map();

/**
 * Return the cached or a new player of `clip`, with its loop reset to the whole clip.
 *
 * @param {Clip} clip
 * @returns {Player}
 */
export function getPlayer(clip) {
  if (players.get(clip.id)?.revision !== clip.revision) releasePlayer(clip.id);
  const player = players.get(clip.id) ?? createPlayer(clip);
  players.delete(clip.id);
  players.set(clip.id, player);
  evictPlayers();
  player.loopStartS = clip.start_s;
  player.loopEndS = clip.end_s;
  return player;
}

/**
 * @returns {Promise<number[]>} The ids of the cached clips that the cell has since removed or shortened.
 */
export async function findStaleClipIds() {
  const cachedPlayers = [...players];
  if (!cachedPlayers.length) return [];
  const revisions = await fetchRevisions([...players.keys()]);
  return cachedPlayers
    .filter(([clipId, player]) => players.get(clipId) === player && player.revision !== revisions[clipId])
    .map(([clipId]) => clipId);
}

/**
 * @param {Clip} clip
 * @returns {string} The clip's label, or else its pseudo-label, or else its suggestion, for display.
 */
export function formatCaption(clip) {
  if (clip.answer) return getActionName(clip.answer);
  if (clip.model_label) return `${getActionName(clip.model_label)} (model-labelled)`;
  return clip.suggestion ? `${getActionName(clip.suggestion)}?` : "no suggestion";
}

/**
 * Create a button that shows the clip's video and caption.
 *
 * @param {Clip} clip
 * @param {(tile: HTMLButtonElement) => void} onClick
 * @returns {HTMLButtonElement}
 */
export function createTile(clip, onClick) {
  const caption = Object.assign(document.createElement("span"), { textContent: formatCaption(clip) });
  const tile = document.createElement("button");
  tile.dataset.clip = clip.id;
  tile.append(getPlayer(clip).element, caption);
  tile.onclick = () => onClick(tile);
  return tile;
}

/**
 * Create a player, and start to download its video. If that fails, the player leaves the cache.
 *
 * @param {Clip} clip
 * @returns {Player}
 */
function createPlayer(clip) {
  const video = Object.assign(document.createElement("video"), { muted: true, playsInline: true });
  const element = createDiv("player", video);
  const player = { element, video, revision: clip.revision, loopStartS: clip.start_s, loopEndS: clip.end_s };
  const downloads = [loadVideo(player, clip.id)];
  if (clip.framing === "people") {
    player.overlay = new PersonOverlay(video);
    element.append(player.overlay.box);
    downloads.push(fetchGeometry(clip.id).then((geometry) => player.overlay.startDrawing(geometry)));
  }
  player.ready = Promise.all(downloads);
  player.ready.catch(() => players.delete(clip.id));
  return player;
}

/**
 * Download a clip's video into `player`, and seek to the start of its loop.
 *
 * @param {Player} player
 * @param {number} clipId
 */
async function loadVideo(player, clipId) {
  const { video } = player;
  const response = await sendRequest(`video?clip=${clipId}`);
  const blob = await response.blob();
  await new Promise((resolve, reject) => {
    video.onloadedmetadata = () => seekToLoopStart(player);
    video.onseeked = resolve;
    video.onerror = () => reject(new Error(`Clip ${clipId} cannot be played. Skip it.`));
    video.src = URL.createObjectURL(blob);
  });
}

/** Release the least recently used players beyond the cache's size, except those in the document. */
function evictPlayers() {
  for (const [clipId, { video }] of [...players].slice(0, -MAX_CACHED_PLAYER_COUNT)) {
    if (!video.isConnected) releasePlayer(clipId);
  }
}

/**
 * Remove a clip's player, if it has one, from the cache and the document, and free its video.
 *
 * @param {number} clipId
 */
export function releasePlayer(clipId) {
  if (!players.has(clipId)) return;
  const { element, video } = players.get(clipId);
  players.delete(clipId);
  element.remove();
  URL.revokeObjectURL(video.src);
  video.removeAttribute("src");
  video.load();
}

/** @param {Player} player */
function seekToLoopStart({ video, loopStartS }) {
  video.currentTime = loopStartS + SEEK_MARGIN_S;
}

/** Keep each visible video playing within its loop. The `loop` attribute would also play the context frames. */
function loopVisibleVideos() {
  for (const player of players.values()) {
    const { video, loopStartS, loopEndS } = player;
    if (!video.offsetParent || !video.readyState || video.seeking) continue;
    const isOutsideLoop = video.currentTime < loopStartS || video.currentTime >= loopEndS - LOOP_END_MARGIN_S;
    if (video.ended || isOutsideLoop) seekToLoopStart(player);
    if (video.paused) video.play().catch(() => {});
  }
}

setInterval(loopVisibleVideos, LOOP_CHECK_INTERVAL_MS);
