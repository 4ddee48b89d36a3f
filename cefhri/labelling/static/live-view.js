/** @file The live camera view with its prediction. The cell renders the frames only while they are requested. */

import { sendRequest } from "./api.js";
import { getElement } from "./dom.js";

const POLL_INTERVAL_MS = 200;

/** Update the live view for as long as the page is open, except while it is hidden. */
export async function pollLiveView() {
  for (;;) {
    if (!document.hidden) await updateLiveView();
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  }
}

/** Show the selected camera's latest frame and prediction, or why there is none. */
async function updateLiveView() {
  const [image, caption] = getElement("live").querySelectorAll("img, p");
  const cameraIndex = getElement("camera")?.selectedIndex ?? 0;
  const response = await sendRequest(`live?camera=${cameraIndex}`).catch(() => null);
  const jpeg = response?.status === 200 ? await response.blob().catch(() => null) : null;
  image.hidden = !jpeg;
  if (!jpeg) {
    caption.textContent = response ? "No decisions are coming. Check the camera." : "The cell does not answer.";
    return;
  }
  URL.revokeObjectURL(image.src);
  image.src = URL.createObjectURL(jpeg);
  const prediction = JSON.parse(response.headers.get("Decision"));
  caption.textContent = prediction
    ? `${prediction.label}, ${Math.round(100 * prediction.score)}%, by version ${prediction.version}`
    : "";
}
