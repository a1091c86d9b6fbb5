// Keeps each rater's progress in the browser. Progress is {at: case index, answers: {case number: {criterion: choice}}}.
// Pages of earlier releases stored the same form under the same key, so neither may change.

const progressKey = (name) => `medreport-review/${review}/rater/${name.toLowerCase()}`;

// Returns the progress stored under a name, or null if there is none or the browser refuses.
function readProgress(name) {
  try {
    return JSON.parse(localStorage.getItem(progressKey(name)));
  } catch {
    return null;
  }
}

function storeProgress(name, progress) {
  try {
    localStorage.setItem(progressKey(name), JSON.stringify(progress));
  } catch {
    find("#unkept").hidden = false;
  }
}

// Resolves once a page that has just loaded can safely use localStorage.
//
// Chromium connects a page to its storage at the first use, and listening for the "storage" event counts as one.
// If a local file does so before the browser's main process has registered the page, it gets an empty storage
// that is never saved. So nothing may use the storage until the rater acts, or this has resolved. Only the main
// process can answer `persisted()`, so any answer ends the wait.
async function storageIsReady() {
  await navigator.storage?.persisted().catch(() => null);
}
