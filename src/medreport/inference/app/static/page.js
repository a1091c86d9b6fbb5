// Holds the open study, and connects the page's controls to the app.

import { chosenFiles, droppedItems, filesOf } from "./files.js";
import { requestExampleFile, requestPage, requestResult, requestStudies } from "./requests.js";

const byId = (id) => document.getElementById(id);
const result = byId("result");

let study = null; // It has the files, views, indication, force and, for an example, truth.
let lastTask = null; // "Try again" repeats it.
let controller = new AbortController();

/** Runs `task` in place of any that is under way. If it fails, its message replaces the result. */
async function run(names, task) {
  controller.abort();
  controller = new AbortController();
  const { signal } = controller;
  lastTask = () => run(names, task);
  setBusy(true);
  try {
    await task(signal);
  } catch (error) {
    if (!signal.aborted) showFailure(error, names);
  }
  if (signal.aborted) return;
  setBusy(false);
  refreshStart();
}

function setBusy(busy) {
  result.inert = busy;
  byId("status").textContent = busy ? "Reading…" : "";
}

/** Drops all that the page holds of the open study. */
function forgetStudy() {
  controller.abort();
  study = lastTask = null;
  result.replaceChildren();
  byId("enlarged").querySelector("img").removeAttribute("src");
  byId("enlarged-caption").textContent = "";
  byId("enlarged").close();
  setBusy(false);
}

/** Does the same, and also drops the other studies of a folder. */
function forgetAll() {
  forgetStudy();
  byId("studies").replaceChildren();
}

/** Returns the indication that was typed for the next study, and clears it so that it is used only once. */
function takeIndication() {
  const field = byId("next-indication");
  if (!field) return "";
  const indication = field.value;
  field.value = "";
  return indication;
}

/** Makes these files the open study, and shows its result. */
async function openStudy(files, indication, signal, truth = "") {
  signal.throwIfAborted();
  // A browser lists dropped files in no fixed order, and some models read images in the order given.
  const sorted = files.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  study = { files: sorted, indication, truth, views: [], force: false };
  await showResult(signal);
  result.scrollIntoView();
}

async function showResult(signal) {
  const html = await requestResult(study, signal);
  signal.throwIfAborted();
  result.innerHTML = html; // The app has escaped every name and text in it.
  byId("truth").textContent = study.truth;
  byId("truth").hidden = !study.truth;
}

/** Shows the open study's result again, after these changes to it. */
async function revise(changes) {
  const focusedId = document.activeElement.id;
  Object.assign(study, changes);
  await run(namesOf(study.files), showResult);
  byId(focusedId)?.focus({ preventScroll: true });
}

function showFailure(error, names) {
  const failure = byId("failure").content.cloneNode(true);
  failure.querySelector(".reason").textContent = error.message;
  failure.querySelector(".names").textContent = names.join(", ");
  for (const button of failure.querySelectorAll("button")) {
    button.hidden = button.dataset.action !== error.remedy;
  }
  result.replaceChildren(failure);
  result.scrollIntoView({ block: "nearest" });
}

function namesOf(files) {
  return files.map((file) => file.name);
}

/** Opens what the user dropped or chose. `collect` returns its files, and `names` stand for them in an error. */
function open(names, isFolder, collect) {
  forgetAll();
  const indication = takeIndication();
  run(names, async (signal) => {
    const files = await collect();
    if (!isFolder) return openStudy(files, indication, signal);
    if (!files.length) throw new Error("The folder holds no images.");
    const studies = await requestStudies(files, signal);
    if (studies.length === 1) return openStudy(studies[0].files, indication, signal);
    listStudies(studies);
    if (indication) byId("next-indication").value = indication; // It waits for the study that is chosen.
  });
}

/** Offers a button for each study of a folder. */
function listStudies(studies) {
  const heading = document.createElement("h2");
  heading.textContent = `The folder holds ${studies.length} studies. Choose one.`;
  const buttons = studies.map(({ name, files }) => {
    const button = document.createElement("button");
    button.textContent = name;
    button.addEventListener("click", () => {
      forgetStudy();
      for (const other of buttons) other.setAttribute("aria-current", other === button);
      const indication = takeIndication();
      run(namesOf(files), (signal) => openStudy(files, indication, signal));
    });
    return button;
  });
  result.replaceChildren();
  byId("studies").replaceChildren(heading, ...buttons);
  byId("studies").scrollIntoView({ block: "nearest" });
}

function openExample(button) {
  forgetAll();
  const names = JSON.parse(button.dataset.files);
  const indication = takeIndication();
  run(names, async (signal) => {
    const files = await Promise.all(names.map((name) => requestExampleFile(name, signal)));
    await openStudy(files, indication, signal, button.dataset.truth);
  });
}

/** Replaces the top of the page if the app has been restarted with another model. */
async function refreshStart() {
  const page = await requestPage().catch(() => null); // If the app has stopped, the next upload will say so.
  if (page && page.getElementById("model").textContent !== byId("model").textContent) {
    byId("start").replaceWith(page.getElementById("start"));
  }
}

async function copy() {
  const message = byId("kept");
  try {
    await navigator.clipboard.writeText(byId("as-text").textContent);
    message.textContent = "Copied.";
  } catch {
    message.textContent = "The browser did not allow copying. Use Save.";
  }
}

function save() {
  const link = document.createElement("a");
  const stem = study.files[0].name.split("/").pop().replace(/\.[a-z]+$/i, "");
  link.download = `${stem}.report.txt`;
  link.href = `data:text/plain;charset=utf-8,${encodeURIComponent(byId("as-text").textContent)}`;
  link.click();
}

function enlarge(button) {
  const { src, alt } = button.querySelector("img");
  byId("enlarged").querySelector("img").src = src;
  byId("enlarged-caption").textContent = alt;
  byId("enlarged").showModal();
}

// Parts of the page are replaced, so the document listens on behalf of their controls.
const actions = {
  "choose-files": () => byId("files").click(),
  "choose-folder": () => byId("folder").click(),
  "open-example": openExample,
  force: () => revise({ force: true }),
  retry: () => lastTask(),
  forget: forgetAll,
  copy,
  save,
  enlarge,
};
document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-action]");
  if (button) actions[button.dataset.action](button);
});

result.addEventListener("change", (event) => {
  if (event.target.matches("select")) {
    const views = study.files.map((_, position) => byId(`view-${position}`).value);
    revise({ views, indication: byId("indication")?.value ?? study.indication });
  }
});
result.addEventListener("submit", (event) => {
  event.preventDefault();
  revise({ indication: byId("indication").value });
});

for (const input of [byId("files"), byId("folder")]) {
  input.addEventListener("change", () => {
    const files = chosenFiles(input);
    input.value = ""; // The same files can then be chosen again.
    if (!files.length) return;
    const topNames = new Set(files.map((file) => file.name.split("/")[0]));
    open([...topNames], input.webkitdirectory, () => files);
  });
}

// Files may be dropped anywhere on the page, since the drop zone is out of view while a report is read.
document.addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
document.addEventListener("drop", (event) => {
  const items = droppedItems(event.dataTransfer);
  if (!items.length) return;
  event.preventDefault();
  const hasFolder = items.some((item) => item.isDirectory);
  open(namesOf(items), hasFolder, () => filesOf(items));
});
// A map that is dragged by accident would otherwise be dropped as a new study.
document.addEventListener("dragstart", (event) => {
  if (event.target instanceof HTMLImageElement) event.preventDefault();
});

byId("enlarged").addEventListener("click", (event) => event.currentTarget.close());
window.addEventListener("focus", refreshStart);
