/** @file The page's entry point: the tabs, and the buttons and keys that act on the active view's selection. */

/** @import { AnnotationEdit, Clip, EditResult } from "./api.js" */

import { HttpError, postJson, sendRequest } from "./api.js";
import { actionButtons, getActionName, getElement, showError, showMessage } from "./dom.js";
import { GridView } from "./grid-view.js";
import { pollLiveView } from "./live-view.js";
import { SingleView } from "./single-view.js";
import { findStaleClipIds, releasePlayer } from "./video-players.js";

/**
 * A tab that shows clips.
 *
 * @typedef {object} ClipView
 * @property {() => Clip[]} getSelectedClips - Return the clips that the buttons act on.
 * @property {() => Promise<void>} open - Load the view when its tab is chosen.
 * @property {() => Promise<void>} pollClips - Called periodically while no task is running.
 * @property {(edits: Object<number, AnnotationEdit>) => Promise<EditResult>} submitEdits - Send edits, by clip id.
 * @property {(clips: Clip[]) => Promise<void>} handleAnnotated - Update the view after edits to `clips`.
 * @property {(clips: Clip[]) => Promise<void>} handleUndone - Update the view after `clips` were reverted.
 * @property {(clipIds: number[]) => Promise<void>} handleStale - Drop clips that were removed or shortened.
 */

/**
 * @typedef {object} ViewCallbacks
 * @property {() => void} onSelectionChange
 * @property {(task: () => Promise<void>) => void} enqueueTask
 */

/** The actions' shortcuts, in order. S and U are those of Skip and Undo. */
const ACTION_KEYS = "1234567890abcdefghijklmnopqrtvwxyz";
const SKIP_ANNOTATION = "";
/** Annotations are ignored for this long after one, or a double tap would label a clip that nobody has seen. */
const DEBOUNCE_MS = 300;
const POLL_INTERVAL_MS = 3000;

const confirmButton = getElement("confirm");
const skipButton = getElement("skip");
const undoButton = getElement("undo");
const tabButtons = document.querySelectorAll("[data-tab]");
const buttonsByKey = new Map([["enter", confirmButton], ["s", skipButton], ["u", undoButton]]);

const viewCallbacks = { onSelectionChange: updateButtons, enqueueTask };
const viewsByTab = { "single-view": new SingleView(viewCallbacks), "grid-view": new GridView(viewCallbacks) };
/** @type {ClipView | undefined} Undefined on the tab for import and export. */
let activeView = viewsByTab["single-view"];
const undoTokens = [];
let pendingTaskCount = 0;
let lastTask = Promise.resolve();

/**
 * Run `task` after all earlier tasks, and show any error. The page is `aria-busy` until all have finished.
 *
 * @param {() => Promise<void>} task
 */
function enqueueTask(task) {
  pendingTaskCount++;
  document.body.ariaBusy = true;
  lastTask = lastTask.then(task).catch(showError).then(() => {
    pendingTaskCount--;
    document.body.ariaBusy = pendingTaskCount > 0;
    updateButtons();
  });
}

/** Enable the buttons that apply to the selected clips, and say what Confirm would do. */
function updateButtons() {
  const clips = activeView?.getSelectedClips() ?? [];
  const canLabel = clips.length > 0 && !clips.some((clip) => clip.isUnplayable);
  const canConfirm = canLabel && clips.every((clip) => clip.suggestion !== null);
  for (const button of actionButtons) button.disabled = !canLabel;
  skipButton.disabled = !clips.length;
  undoButton.disabled = !undoTokens.length;
  confirmButton.disabled = !canConfirm;
  confirmButton.querySelector("span").textContent = canConfirm ? formatConfirmText(clips) : "Confirm";
}

/**
 * @param {Clip[]} clips - Each has a suggestion.
 * @returns {string} The text of the Confirm button, which names the suggestion if all have the same.
 */
function formatConfirmText(clips) {
  const suggestions = new Set(clips.map((clip) => clip.suggestion));
  if (suggestions.size > 1) return `Confirm ${clips.length} suggestions`;
  return `Confirm: ${getActionName(clips[0].suggestion)}`;
}

/**
 * Annotate the selected clips. It does nothing while a task is running, after which the selection may differ.
 *
 * @param {(clip: Clip) => string} getAnnotation - Returns an action id or `SKIP_ANNOTATION`.
 */
function annotateSelection(getAnnotation) {
  if (pendingTaskCount) return;
  enqueueTask(async () => {
    const clips = activeView.getSelectedClips();
    const edits = Object.fromEntries(clips.map((clip) => [clip.id, [clip.answer, getAnnotation(clip)]]));
    const { token: undoToken, passed: conflictingIds } = await activeView.submitEdits(edits);
    if (undoToken) undoTokens.push(undoToken);
    if (conflictingIds.length) {
      showError({ message: `Clip ${conflictingIds.join(", ")}: answered elsewhere or removed meanwhile, and left so.` });
    } else {
      showMessage(formatAnnotations(clips, clips.map(getAnnotation)));
    }
    await activeView.handleAnnotated(clips);
    updateButtons();
    await new Promise((resolve) => setTimeout(resolve, DEBOUNCE_MS));
  });
}

/**
 * @param {Clip[]} clips
 * @param {string[]} annotations - One for each clip.
 * @returns {string} A status line that names the clips and their distinct annotations.
 */
function formatAnnotations(clips, annotations) {
  const subject = clips.length > 1 ? `${clips.length} clips` : `Clip ${clips[0].id}`;
  const names = [...new Set(annotations)].map((annotation) => {
    return annotation === SKIP_ANNOTATION ? "skipped" : getActionName(annotation);
  });
  return `${subject}: ${names.join(", ")}.`;
}

/** Take forgotten video off the page, and let the active view look for new clips. */
async function pollCell() {
  const staleIds = await findStaleClipIds();
  if (staleIds.length) {
    // As a task, since a player must not be released while another task awaits its video.
    enqueueTask(async () => {
      staleIds.forEach(releasePlayer);
      await activeView?.handleStale(staleIds);
      updateButtons();
      await new Promise((resolve) => setTimeout(resolve, DEBOUNCE_MS));
    });
  }
  if (!pendingTaskCount) await activeView?.pollClips();
}

/** Undo the last edit. If the request does not reach the cell, its token is kept for another try. */
async function undoLastEdit() {
  if (!undoTokens.length) return;
  const { clips } = await postJson("undo", { token: undoTokens.at(-1) }).catch((error) => {
    if (error instanceof HttpError) undoTokens.pop();
    throw error;
  });
  undoTokens.pop();
  showMessage("Undone.");
  await activeView.handleUndone(clips);
}

/**
 * Show the tab of `selectedButton`, hide the others, and open its view.
 *
 * @param {HTMLButtonElement} selectedButton
 */
async function switchTab(selectedButton) {
  for (const button of tabButtons) {
    button.setAttribute("aria-pressed", button === selectedButton);
    getElement(button.dataset.tab).hidden = button !== selectedButton;
  }
  activeView = viewsByTab[selectedButton.dataset.tab];
  getElement("annotation-controls").hidden = !activeView;
  showMessage("");
  await activeView?.open();
}

/**
 * Upload the file of `input` as labels, and clear the input so that the same file can be chosen again.
 *
 * @param {HTMLInputElement} input
 */
async function importLabelFile(input) {
  const [file] = input.files;
  const query = new URLSearchParams({ name: file.name, replace: getElement("replace").checked });
  const response = await sendRequest(`labels?${query}`, { method: "POST", body: file }).finally(() => {
    input.value = "";
  });
  const { text } = await response.json();
  showMessage(text);
}

/**
 * Click the button whose shortcut was pressed.
 *
 * @param {KeyboardEvent} event
 */
function handleShortcut(event) {
  const button = buttonsByKey.get(event.key?.toLowerCase());
  if (!activeView || !button || event.ctrlKey || event.metaKey || event.altKey) return;
  // A control that was focused with Tab keeps its own keys.
  if (event.target.matches("select") || (event.key === "Enter" && event.target.matches("button, a"))) return;
  event.preventDefault();
  if (!event.repeat) button.click();
}

/**
 * Take the focus off a button that was clicked with a pointer, so that Enter still confirms.
 *
 * @param {MouseEvent} event
 */
function blurClickedButton(event) {
  const isPointerClick = event.detail > 0;
  if (isPointerClick) event.target.closest("button")?.blur();
}

confirmButton.onclick = () => annotateSelection((clip) => clip.suggestion);
skipButton.onclick = () => annotateSelection(() => SKIP_ANNOTATION);
undoButton.onclick = () => enqueueTask(undoLastEdit);
for (const [index, button] of actionButtons.entries()) {
  button.onclick = () => annotateSelection(() => button.dataset.action);
  if (index < ACTION_KEYS.length) {
    button.querySelector("kbd").textContent = ACTION_KEYS[index].toUpperCase();
    buttonsByKey.set(ACTION_KEYS[index], button);
  }
}
for (const button of tabButtons) button.onclick = () => enqueueTask(() => switchTab(button));
getElement("file").onchange = ({ target }) => enqueueTask(() => importLabelFile(target));
document.addEventListener("keydown", handleShortcut);
document.addEventListener("click", blurClickedButton);

enqueueTask(() => viewsByTab["single-view"].open());
setInterval(() => {
  if (!pendingTaskCount) pollCell().catch(showError);
}, POLL_INTERVAL_MS);
if (getElement("live")) pollLiveView();
