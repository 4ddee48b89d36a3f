/** @file The tab "Many": a grid for labelling and reviewing many clips at once. */

/** @import { Clip } from "./api.js" */
/** @import { ClipView, ViewCallbacks } from "./main.js" */

import { fetchClips, postJson } from "./api.js";
import { getElement, showLabelCounts } from "./dom.js";
import { createTile } from "./video-players.js";

const PAGE_SIZE = 20;
const VIEWS_WITH_ACTION_FILTER = ["labelled", "model"];

const grid = getElement("grid");
const viewSelect = getElement("view");
const actionFilter = getElement("action-filter");
const nextPageButton = getElement("next-page");

/**
 * @param {Element} [tile]
 * @returns {boolean} Whether `tile` exists and is selected.
 */
function isSelected(tile) {
  return tile?.getAttribute("aria-pressed") === "true";
}

/** @implements {ClipView} */
export class GridView {
  /** @type {ViewCallbacks} */
  #callbacks;
  /** @type {Clip[]} In the order of the tiles. */
  #clips = [];
  /** @type {?number} The current page has the clips with lower ids; null is the first page. */
  #beforeId = null;

  /** @param {ViewCallbacks} callbacks */
  constructor(callbacks) {
    this.#callbacks = callbacks;
    for (const select of [viewSelect, actionFilter]) {
      select.onchange = () => {
        select.blur();
        callbacks.enqueueTask(() => this.#goToPage(null));
      };
    }
    nextPageButton.onclick = () => callbacks.enqueueTask(() => {
      return this.#goToPage(this.#isLastPage() ? null : this.#clips.at(-1).id);
    });
    getElement("select-all").onclick = () => {
      const tiles = [...grid.children];
      this.#setSelected(tiles, !tiles.every(isSelected));
    };
  }

  getSelectedClips() {
    return this.#clips.filter((_, index) => isSelected(grid.children[index]));
  }

  open() {
    return this.#goToPage(null);
  }

  /** Do nothing: a reload would clear the selection. */
  async pollClips() {}

  submitEdits(edits) {
    return postJson("answer", { answers: edits });
  }

  handleAnnotated() {
    return this.#loadPage();
  }

  handleUndone() {
    return this.#loadPage();
  }

  /** Reload the page if it has one of the clips, and select the same clips again. */
  async handleStale(clipIds) {
    if (!this.#clips.some(({ id }) => clipIds.includes(id))) return;
    const selectedIds = this.getSelectedClips().map(({ id }) => String(id));
    await this.#loadPage();
    this.#setSelected([...grid.children].filter((tile) => selectedIds.includes(tile.dataset.clip)), true);
  }

  #isLastPage() {
    return this.#clips.length < PAGE_SIZE;
  }

  /**
   * Load the page of the clips with ids below `beforeId`, or the first page if that is null.
   *
   * @param {?number} beforeId
   */
  #goToPage(beforeId) {
    this.#beforeId = beforeId;
    return this.#loadPage();
  }

  /** Fetch the current page with the chosen filters, and show it with nothing selected. */
  async #loadPage() {
    const view = viewSelect.value;
    const hasActionFilter = VIEWS_WITH_ACTION_FILTER.includes(view);
    const query = { view, count: PAGE_SIZE };
    if (this.#beforeId) query.before = this.#beforeId;
    if (hasActionFilter && actionFilter.value) query.action = actionFilter.value;
    const { clips, labelled } = await fetchClips(query);
    showLabelCounts(labelled);
    // Grouped by suggestion, so that a wrong one is easy to see.
    if (view === "next") clips.sort((a, b) => (a.suggestion ?? "").localeCompare(b.suggestion ?? ""));
    this.#clips = clips;
    actionFilter.hidden = !hasActionFilter;
    nextPageButton.hidden = view === "next" || (this.#isLastPage() && !this.#beforeId);
    nextPageButton.textContent = this.#isLastPage() ? "Newest" : "Older";
    getElement("grid-empty").hidden = clips.length > 0;
    const toggleTile = (tile) => this.#setSelected([tile], !isSelected(tile));
    grid.replaceChildren(...clips.map((clip) => createTile(clip, toggleTile)));
    this.#setSelected(grid.children, false);
  }

  /**
   * Select or deselect `tiles`, and report the change.
   *
   * @param {Iterable<Element>} tiles
   * @param {boolean} selected
   */
  #setSelected(tiles, selected) {
    for (const tile of tiles) tile.setAttribute("aria-pressed", selected);
    this.#callbacks.onSelectionChange();
  }
}
