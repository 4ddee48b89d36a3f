/** @file The elements that all views share: the status line and the action buttons. */

/** One button for each action, with the action's id in `dataset.action`. */
export const actionButtons = [...document.querySelectorAll("[data-action]")];

const actionNames = new Map(
  actionButtons.map((button) => [button.dataset.action, button.querySelector("span").textContent]),
);

/**
 * @param {string} id
 * @returns {?HTMLElement} The element with that id.
 */
export function getElement(id) {
  return document.getElementById(id);
}

/**
 * @param {string} className
 * @param {...Node} children
 * @returns {HTMLDivElement}
 */
export function createDiv(className, ...children) {
  const element = Object.assign(document.createElement("div"), { className });
  element.append(...children);
  return element;
}

/**
 * @param {string} actionId
 * @returns {string} The action's display name, or the id of an action that is no longer configured.
 */
export function getActionName(actionId) {
  return actionNames.get(actionId) ?? actionId;
}

/**
 * Show `text` in the status line.
 *
 * @param {string} text
 */
export function showMessage(text) {
  Object.assign(getElement("notice"), { textContent: text, className: "faint" });
}

/**
 * Show an error's message in the status line.
 *
 * @param {{message: string}} error
 */
export function showError({ message }) {
  Object.assign(getElement("notice"), { textContent: message, className: "bad" });
}

/**
 * Show each action's number of labelled clips on its button.
 *
 * @param {Object<string, number>} countsByActionId
 */
export function showLabelCounts(countsByActionId) {
  // A Map, because an action's id may be the name of an inherited property, such as "constructor".
  const counts = new Map(Object.entries(countsByActionId));
  for (const button of actionButtons) {
    button.querySelector("small").textContent = counts.get(button.dataset.action) ?? 0;
  }
}
