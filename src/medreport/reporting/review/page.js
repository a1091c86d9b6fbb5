"use strict";
const find = (selector) => document.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const { review, format } = find("#welcome").dataset;
const cases = all("article");
const questions = all(".question");
const criteria = questions.map((question) => question.dataset.criterion);
const CHOICES = ["1", "2", "same"];

let rater = "";
let progress = { at: 0, answers: {} }; // answers: {case number: {criterion: choice}}
let asking = 0;

// Each rater's progress lies under a name of its own, so that two can share a browser.
const slot = (name) => `medreport-review/${review}/${name}`;
const progressSlot = () => slot(`rater/${rater.toLowerCase()}`);

function recall(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

function keep(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    find("#unkept").hidden = false;
  }
}

const answersOf = (index) => progress.answers[index + 1] ?? {};
const isRated = (index) => criteria.every((criterion) => answersOf(index)[criterion]);

function show() {
  const rated = cases.filter((_, index) => isRated(index)).length;
  cases.forEach((each, index) => (each.hidden = index !== progress.at));
  questions.forEach((question, index) => {
    question.setAttribute("aria-current", index === asking);
    for (const button of all("button", question)) {
      button.setAttribute("aria-pressed", button.dataset.choice === answersOf(progress.at)[criteria[index]]);
    }
  });
  find("#place").textContent = `Case ${progress.at + 1} of ${cases.length}`;
  find("#count").textContent = `${rated} rated`;
  find("progress").value = rated;
  find("#finished").hidden = rated < cases.length;
  find("#previous").disabled = progress.at === 0;
  find("#next").disabled = progress.at === cases.length - 1;
  find("#unrated").disabled = rated === cases.length;
}

function go(index) {
  progress.at = Math.min(Math.max(index, 0), cases.length - 1);
  ask(criteria.findIndex((criterion) => !answersOf(progress.at)[criterion]));
  keep(progressSlot(), progress);
  scrollTo(0, 0);
}

function ask(index) {
  asking = Math.max(index, 0);
  show();
}

function goToUnrated() {
  const later = cases.map((_, step) => (progress.at + 1 + step) % cases.length);
  go(later.find((index) => !isRated(index)) ?? progress.at);
}

function answer(question, choice) {
  const wasRated = isRated(progress.at);
  progress.answers[progress.at + 1] = { ...answersOf(progress.at), [criteria[question]]: choice };
  keep(progressSlot(), progress);
  if (isRated(progress.at) && !wasRated) goToUnrated();
  else ask((question + 1) % questions.length);
}

function start(name, saved = {}) {
  const known = name === rater ? progress : { at: 0, answers: {} };
  rater = name;
  progress = recall(progressSlot()) ?? known;
  for (const [number, given] of Object.entries(saved)) {
    progress.answers[number] = { ...given, ...progress.answers[number] };
  }
  keep(slot("last"), rater);
  find("#name").value = rater;
  find("#leave").textContent = `Rater: ${rater}`;
  showWork(true);
  go(progress.at);
}

function showWork(working) {
  document.activeElement.blur();
  find("#welcome").hidden = working;
  find("#work").hidden = !working;
  find("#refusal").hidden = true;
}

function save() {
  const ratings = Object.entries(progress.answers).map(([number, given]) => ({ case: +number, ...given }));
  const text = JSON.stringify({ format: +format, review, rater, ratings }, null, 1);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  link.download = `${rater.replace(/[^\p{L}\p{N}]+/gu, "_")}-${review.slice(0, 6)}.ratings.json`;
  link.click();
}

async function resume(input) {
  try {
    const saved = JSON.parse(await input.files[0].text());
    if (saved.review !== review) throw new Error("another review");
    const valid = (rating) => criteria.filter((criterion) => CHOICES.includes(rating[criterion]));
    const answers = saved.ratings
      .filter((rating) => cases[rating.case - 1])
      .map((rating) => [rating.case, Object.fromEntries(valid(rating).map((name) => [name, rating[name]]))]);
    start(saved.rater.trim(), Object.fromEntries(answers));
    if (isRated(progress.at)) goToUnrated();
  } catch {
    find("#refusal").textContent = "That file was not saved from this review. Nothing was changed.";
    find("#refusal").hidden = false;
  }
  input.value = "";
}

function enlarge(image) {
  find("dialog img").src = image.src;
  if (!find("dialog").open) find("dialog").showModal();
}

function enlargeNext() {
  const images = all("img", cases[progress.at]);
  const shown = find("dialog").open ? images.findLastIndex((each) => each.src === find("dialog img").src) : -1;
  if (images[shown + 1]) enlarge(images[shown + 1]);
  else find("dialog").close();
}

const KEYS = {
  1: () => answer(asking, "1"),
  2: () => answer(asking, "2"),
  s: () => answer(asking, "same"),
  arrowleft: () => go(progress.at - 1),
  arrowright: () => go(progress.at + 1),
  arrowup: () => ask(0),
  arrowdown: () => ask(1),
  u: goToUnrated,
  z: enlargeNext,
  d: save,
};

addEventListener("keydown", (event) => {
  const action = KEYS[event.key?.toLowerCase()];
  if (!action || find("#work").hidden || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  // A key held down would rate cases unseen, and so would one pressed behind an enlarged image.
  if (!event.repeat && (!find("dialog").open || action === enlargeNext)) action();
});
addEventListener("storage", (event) => {
  if (!rater || event.key !== progressSlot() || !event.newValue) return;
  progress.answers = JSON.parse(event.newValue).answers; // given in another tab
  show();
});
questions.forEach((question, index) => {
  for (const button of all("button", question)) {
    button.onclick = (event) => event.detail < 2 && answer(index, button.dataset.choice);
  }
});
for (const button of all(".images button")) button.onclick = () => enlarge(button.firstElementChild);
find("dialog").onclick = () => find("dialog").close();
find("#previous").onclick = KEYS.arrowleft;
find("#next").onclick = KEYS.arrowright;
find("#unrated").onclick = goToUnrated;
find("#save").onclick = save;
find("#resume").onchange = (event) => resume(event.target);
find("#leave").onclick = () => {
  keep(slot("last"), null);
  showWork(false);
  find("#name").select();
};
find("#welcome").onsubmit = (event) => {
  event.preventDefault();
  start(find("#name").value.trim());
};
if (recall(slot("last"))) start(recall(slot("last")));
