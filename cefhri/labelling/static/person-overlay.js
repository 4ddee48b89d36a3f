/** @file The person's box over a video of crops, and a map of the camera's frame, synchronized with the video. */

/** @import { Geometry, Region } from "./api.js" */

import { createDiv } from "./dom.js";

/** @type {Region} */
const FULL_FRAME = [0, 0, 1, 1];
const DEFAULT_ASPECT_RATIO = 16 / 9;
/** Added to a time in frames, so that rounding does not select the previous frame. */
const FRAME_INDEX_MARGIN = 0.01;

export class PersonOverlay {
  /** The person's box. Its parent must have the size of the video. */
  box = createDiv("person-box");
  /** The camera's frame, with the crop's window and the person's box. */
  map;
  #mapWindow = createDiv("crop-window");
  #mapBox = createDiv("person-box");
  /** @type {HTMLVideoElement} */
  #video;

  /** @param {HTMLVideoElement} video */
  constructor(video) {
    this.#video = video;
    this.box.hidden = true;
    this.map = createDiv("frame-map", this.#mapWindow, this.#mapBox);
    this.map.role = "img";
    this.map.title = "The person's position in the camera's frame";
  }

  /**
   * Draw the video's current frame, and from then on each frame that it presents.
   *
   * @param {Geometry} geometry
   */
  startDrawing(geometry) {
    const video = this.#video;
    const drawCurrentFrame = () => this.#drawFrame(geometry, video.currentTime);
    const drawPresentedFrame = (_, { mediaTime }) => {
      this.#drawFrame(geometry, mediaTime);
      video.requestVideoFrameCallback(drawPresentedFrame);
    };
    this.map.style.aspectRatio = estimateAspectRatio(geometry.windows);
    this.box.hidden = false;
    drawCurrentFrame();
    // A video outside the document presents no frames, but it does seek.
    video.addEventListener("seeked", drawCurrentFrame);
    if (video.requestVideoFrameCallback) video.requestVideoFrameCallback(drawPresentedFrame);
    else video.addEventListener("timeupdate", drawCurrentFrame);
  }

  /**
   * @param {Geometry} geometry
   * @param {number} timeS - A time in the video file.
   */
  #drawFrame({ windows, boxes, rate_hz: rateHz }, timeS) {
    const index = Math.min(Math.floor(timeS * rateHz + FRAME_INDEX_MARGIN), boxes.length - 1);
    positionElement(this.box, boxes[index], windows[index]);
    positionElement(this.#mapWindow, windows[index], FULL_FRAME);
    positionElement(this.#mapBox, boxes[index], FULL_FRAME);
  }
}

/**
 * Position `element` at `region`, in a parent element that shows `parentRegion`.
 *
 * @param {HTMLElement} element
 * @param {Region} region
 * @param {Region} parentRegion
 */
function positionElement(element, [left, top, right, bottom], [parentLeft, parentTop, parentRight, parentBottom]) {
  const xScale = 100 / (parentRight - parentLeft);
  const yScale = 100 / (parentBottom - parentTop);
  Object.assign(element.style, {
    left: `${(left - parentLeft) * xScale}%`,
    top: `${(top - parentTop) * yScale}%`,
    width: `${(right - left) * xScale}%`,
    height: `${(bottom - top) * yScale}%`,
  });
}

/**
 * Estimate the frame's aspect ratio, which is not stored. A window is square in pixels unless the frame limits it.
 *
 * @param {Region[]} windows
 * @returns {number} Width over height.
 */
function estimateAspectRatio(windows) {
  const sizes = windows.map(([left, top, right, bottom]) => [right - left, bottom - top]);
  const size = sizes.find(([width, height]) => width < 1 && height < 1);
  return size ? size[1] / size[0] : DEFAULT_ASPECT_RATIO;
}
