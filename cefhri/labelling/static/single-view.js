/** @file The tab "One by one": the annotation queue, one clip at a time, with sliders to trim it. */

/** @import { Clip } from "./api.js" */
/** @import { ClipView, ViewCallbacks } from "./main.js" */
/** @import { Player } from "./video-players.js" */

import { fetchClips, postJson } from "./api.js";
import { getElement, showError, showLabelCounts } from "./dom.js";
import { SEEK_MARGIN_S, createTile, formatCaption, getPlayer } from "./video-players.js";

/** The current clip and the upcoming ones. */
const QUEUE_LENGTH = 6;
/** Moving the end slider previews this many frames before it. */
const END_PREVIEW_FRAME_COUNT = 3;
/** The sliders snap to frames, so a smaller total offset from the clip's bounds is rounding and not a trim. */
const MIN_TRIM_FRAME_COUNT = 0.6;

const stage = getElement("stage");
const startSlider = getElement("trim-start");
const endSlider = getElement("trim-end");
const frameDurationS = Number(startSlider.step);

/** @implements {ClipView} */
export class SingleView {
  /** @type {ViewCallbacks} */
  #callbacks;
  /** @type {Clip[]} The current clip, and then the upcoming ones. */
  #clips = [];
  /** @type {?Player} The current clip's. */
  #player = null;
  /** Identifies the latest request. An earlier one's response may include a clip that has since been annotated. */
  #requestId = 0;

  /** @param {ViewCallbacks} callbacks */
  constructor(callbacks) {
    this.#callbacks = callbacks;
    startSlider.oninput = () => {
      startSlider.value = Math.min(startSlider.valueAsNumber, endSlider.valueAsNumber - frameDurationS);
      this.#previewTrim(startSlider.valueAsNumber);
    };
    endSlider.oninput = () => {
      endSlider.value = Math.max(endSlider.valueAsNumber, startSlider.valueAsNumber + frameDurationS);
      this.#previewTrim(endSlider.valueAsNumber - END_PREVIEW_FRAME_COUNT * frameDurationS);
    };
  }

  /** Return the current clip, once it is on the screen. */
  getSelectedClips() {
    const [clip] = this.#clips;
    return clip && stage.dataset.clip === String(clip.id) ? [clip] : [];
  }

  open() {
    return this.#replaceQueue([]);
  }

  /** Look for new clips if the queue is empty. */
  async pollClips() {
    if (!this.#clips.length) await this.#refillQueue();
  }

  /** Send the current clip's edit, as a trim if it is a label and a slider has been moved. */
  submitEdits(edits) {
    const [clip] = this.#clips;
    const edit = edits[clip.id];
    const [, newLabel] = edit;
    const startS = startSlider.valueAsNumber;
    const endS = endSlider.valueAsNumber;
    const trimmedS = Math.abs(startS - clip.start_s) + Math.abs(endS - clip.end_s);
    if (newLabel && trimmedS > MIN_TRIM_FRAME_COUNT * frameDurationS) {
      return postJson("trim", { clip: clip.id, answer: edit, start_s: startS, end_s: endS });
    }
    return postJson("answer", { answers: edits });
  }

  /** Advance to the next clip. */
  handleAnnotated([annotatedClip]) {
    return this.#replaceQueue(this.#getClipsExcept([annotatedClip]));
  }

  /** Put the reverted clips at the front of the queue. */
  handleUndone(revertedClips) {
    return this.#replaceQueue([...revertedClips, ...this.#getClipsExcept(revertedClips)].slice(0, QUEUE_LENGTH));
  }

  /** Take the clips out of the queue. The current clip keeps its sliders unless it is one of them. */
  async handleStale(clipIds) {
    const remainingClips = this.#clips.filter(({ id }) => !clipIds.includes(id));
    if (remainingClips[0] !== this.#clips[0]) {
      await this.#replaceQueue(remainingClips);
    } else if (remainingClips.length < this.#clips.length) {
      this.#clips = remainingClips;
      await this.#refillQueue();
    }
  }

  /**
   * @param {Clip[]} excludedClips
   * @returns {Clip[]} The queue without the clips that have their ids.
   */
  #getClipsExcept(excludedClips) {
    return this.#clips.filter((clip) => !excludedClips.some(({ id }) => id === clip.id));
  }

  /**
   * Show the first of `clips` and refill the queue, which is awaited only if there is nothing to show.
   *
   * @param {Clip[]} clips
   */
  async #replaceQueue(clips) {
    this.#requestId++;
    this.#clips = clips;
    if (clips.length) {
      await this.#showCurrentClip();
      this.#refillQueue().catch(showError);
    } else {
      await this.#refillQueue();
    }
  }

  /** Replace the upcoming clips with the cell's latest selection. The current clip, if any, stays. */
  async #refillQueue() {
    const requestId = ++this.#requestId;
    const { clips, labelled } = await fetchClips({ count: QUEUE_LENGTH });
    showLabelCounts(labelled);
    if (requestId !== this.#requestId) return;
    const [currentClip] = this.#clips;
    if (currentClip) {
      this.#clips = [currentClip, ...clips.filter(({ id }) => id !== currentClip.id)].slice(0, QUEUE_LENGTH);
      this.#showUpcomingClips();
    } else {
      this.#clips = clips;
      await this.#showCurrentClip();
    }
  }

  /** Show the first clip of the queue once its video has loaded, or say that the queue is empty. */
  async #showCurrentClip() {
    const [clip] = this.#clips;
    getElement("empty").hidden = Boolean(clip);
    getElement("current").hidden = !clip;
    if (clip) {
      await this.#loadPlayer(clip);
      const { element, overlay } = this.#player;
      stage.replaceChildren(element);
      if (overlay && !clip.isUnplayable) stage.append(overlay.map);
      stage.dataset.clip = clip.id;
      const recordedAt = new Date(1000 * clip.recorded_at).toLocaleString();
      getElement("clip-details").textContent = `Clip ${clip.id}, ${recordedAt}: ${formatCaption(clip)}`;
      startSlider.max = endSlider.max = clip.end_s + SEEK_MARGIN_S;
      startSlider.value = clip.start_s;
      endSlider.value = clip.end_s;
      this.#applyTrim();
    }
    this.#showUpcomingClips();
    this.#callbacks.onSelectionChange();
  }

  /**
   * Wait for the player of `clip` and rewind it. If its video cannot be loaded, show why and mark the clip.
   *
   * @param {Clip} clip
   */
  async #loadPlayer(clip) {
    this.#player = getPlayer(clip);
    try {
      await this.#player.ready;
      clip.isUnplayable = false;
    } catch (error) {
      showError(error);
      clip.isUnplayable = true;
    }
    this.#player.video.currentTime = clip.start_s + SEEK_MARGIN_S;
  }

  /** Show a tile for each upcoming clip, which a click moves to the front of the queue. */
  #showUpcomingClips() {
    const moveToFront = (clip) => this.#callbacks.enqueueTask(() => {
      this.#clips = [clip, ...this.#getClipsExcept([clip])];
      return this.#showCurrentClip();
    });
    const tiles = this.#clips.slice(1).map((clip) => createTile(clip, () => moveToFront(clip)));
    getElement("upcoming").replaceChildren(...tiles);
  }

  /** Show the sliders' times, and loop the player between them. */
  #applyTrim() {
    for (const slider of [startSlider, endSlider]) {
      getElement(`${slider.id}-text`).textContent = `${slider.valueAsNumber.toFixed(1)} s`;
    }
    this.#player.loopStartS = startSlider.valueAsNumber;
    this.#player.loopEndS = endSlider.valueAsNumber;
  }

  /**
   * Apply the sliders, and seek to `timeS` or, if that is later, to the start of the loop.
   *
   * @param {number} timeS
   */
  #previewTrim(timeS) {
    this.#applyTrim();
    this.#player.video.currentTime = Math.max(this.#player.loopStartS + SEEK_MARGIN_S, timeS);
  }
}
