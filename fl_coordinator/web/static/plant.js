// Keeps the plant's page up to date, and asks for confirmation before a rollback.

const REFRESH_INTERVAL_MS = 2000;
const REQUEST_TIMEOUT_MS = 10000;

let displayedHtml = document.querySelector("main").innerHTML;

/** Replace <main> with that of `pageHtml` only if it differs, so that a text selection or a tap survives. */
function updateMain(pageHtml) {
  const newMain = new DOMParser().parseFromString(pageHtml, "text/html").querySelector("main");
  if (newMain.innerHTML !== displayedHtml) {
    displayedHtml = newMain.innerHTML;
    document.querySelector("main").replaceWith(newMain);
  }
}

/** Fetch and display the page, or show a warning if that fails. Then schedule the next refresh. */
async function refreshPage() {
  const staleWarning = document.getElementById("stale");
  try {
    const response = await fetch("/", { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
    if (response.redirected) {
      // The session has ended, so go to the login page.
      location.assign(response.url);
      return;
    }
    updateMain(await response.text());
    staleWarning.hidden = true;
  } catch {
    staleWarning.hidden = false;
  }
  setTimeout(refreshPage, REFRESH_INTERVAL_MS);
}

/** Cancel the submission of a form that has `data-confirm`, unless the user confirms that question. */
function confirmSubmission(event) {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
}

document.addEventListener("submit", confirmSubmission);
setTimeout(refreshPage, REFRESH_INTERVAL_MS);
