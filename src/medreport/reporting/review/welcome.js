// The first screen, which learns who is rating from a name, a saved file or a reload.

const CHOICES = ["1", "2", "same"];
const ownerDialog = find("#owner");

let answersToRename = {}; // A file's answers wait here for a new name, when someone else has the file's name.

// Where the browser stores nothing, the last rater's progress is still in memory.
const progressOf = (name) => readProgress(name) ?? (name === rater ? progress : { at: 0, answers: {} });
const countOfCases = (count) => `${count} case${count === 1 ? "" : "s"}`;

function showWork(working) {
  document.activeElement.blur();
  find("#welcome").hidden = working;
  find("#work").hidden = !working;
  // The tab's history entry outlives a reload, and unlike the browser's storage it can be read at once.
  history.replaceState(working ? { rater } : null, "");
  clearMessages();
}

function clearMessages() {
  answersToRename = {};
  find("#refusal").hidden = find("#rename").hidden = true;
}

function showMessage(selector, text) {
  find(selector).textContent = text;
  find(selector).hidden = false;
  find(selector).scrollIntoView({ block: "nearest" });
}

// Opens the cases for a rater, with the answers in the browser and those of a `saved` file, if there is one.
function start(name, saved = {}, fileWins = false) {
  progress = progressOf(name);
  rater = name;
  for (const [number, choices] of Object.entries(saved)) {
    const stored = progress.answers[number];
    progress.answers[number] = fileWins ? { ...stored, ...choices } : { ...choices, ...stored };
  }
  addEventListener("storage", followOtherTab); // It must not be added while the page loads: see storage.js.
  find("#name").value = rater;
  find("#leave").textContent = `Rater: ${rater}`;
  showWork(true);
  if (Object.keys(saved).length && isRated(progress.at)) goToUnrated();
  else goToCase(progress.at);
}

// Starts, but asks first if the browser holds any answer under this name that the rater has not brought.
function startOrAsk(name, saved) {
  const stored = Object.entries(progressOf(name).answers);
  const countCases = (test) =>
    stored.filter(([number, choices]) => Object.keys(choices).some((key) => test(choices[key], saved[number]?.[key]))).length;
  const notBrought = countCases((inBrowser, inFile) => inFile !== inBrowser);
  const differing = countCases((inBrowser, inFile) => inFile && inFile !== inBrowser);
  if (!notBrought) return start(name, saved);

  find("#owner-question").textContent = differing
    ? `This browser holds answers of “${name}” that differ from the file's in ${countOfCases(differing)}. Which should be kept?`
    : `This browser already holds answers of “${name}” for ${countOfCases(notBrought)}. Are they yours?`;
  find("#mine").hidden = differing > 0;
  find("#browser").hidden = find("#file").hidden = !differing;
  const closeAnd = (action) => () => {
    ownerDialog.close();
    action();
  };
  find("#mine").onclick = find("#browser").onclick = closeAnd(() => start(name, saved));
  find("#file").onclick = closeAnd(() => start(name, saved, true));
  find("#not-mine").onclick = closeAnd(() => askForAnotherName(name, saved));
  ownerDialog.showModal();
}

function askForAnotherName(name, saved) {
  answersToRename = saved;
  const aboutFile = Object.keys(saved).length ? " The file's answers will go under it." : "";
  showMessage("#rename", `Someone else uses “${name}” here. Type another name, such as your full one.${aboutFile}`);
  find("#name").focus();
  find("#name").select();
}

// Returns the name and the answers in a rater's file. Throws if the file was not saved from this review.
async function readRatings(file) {
  const saved = JSON.parse(await file.text());
  if (saved.review !== review) throw new Error("The file belongs to another review.");
  const valid = (rating) => criteria.filter((criterion) => CHOICES.includes(rating[criterion]));
  const answers = saved.ratings
    .filter((rating) => cases[rating.case - 1])
    .map((rating) => [rating.case, Object.fromEntries(valid(rating).map((name) => [name, rating[name]]))]);
  return [saved.rater.trim(), Object.fromEntries(answers)];
}

async function resumeFromFile(input) {
  clearMessages();
  try {
    startOrAsk(...(await readRatings(input.files[0])));
  } catch {
    showMessage("#refusal", "That file was not saved from this review. Nothing was changed.");
  }
  input.value = "";
}

// Only a reload goes straight on. Whoever opens the page anew is asked for a name.
async function resumeAfterReload() {
  const name = history.state?.rater;
  const reloaded = performance.getEntriesByType("navigation")[0]?.type === "reload";
  if (!name || !reloaded) return history.replaceState(null, "");
  find("#welcome").hidden = true;
  await storageIsReady();
  if (readProgress(name)) start(name);
  else showWork(false);
}

find("#resume").onchange = (event) => resumeFromFile(event.target);
find("#cancel").onclick = () => ownerDialog.close();
find("#leave").onclick = () => {
  showWork(false);
  find("#name").focus();
  find("#name").select();
};
find("#welcome").onsubmit = (event) => {
  event.preventDefault();
  startOrAsk(find("#name").value.trim(), answersToRename);
};
resumeAfterReload();
