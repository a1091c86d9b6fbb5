// Steps through the cases, records the rater's answers, and saves them as a file.

const cases = all("article");
const questions = all(".question");
const criteria = questions.map((question) => question.dataset.criterion);

let rater = "";
let progress = { at: 0, answers: {} };
let activeQuestion = 0;

const answersOf = (index) => progress.answers[index + 1] ?? {};
const isRated = (index) => criteria.every((criterion) => answersOf(index)[criterion]);
const hasIdenticalReports = (index) => Boolean(cases[index].querySelector(".alike"));

function refresh() {
  const rated = cases.filter((_, index) => isRated(index)).length;
  cases.forEach((article, index) => (article.hidden = index !== progress.at));
  questions.forEach((question, index) => {
    question.setAttribute("aria-current", index === activeQuestion);
    for (const button of all("button", question)) {
      button.setAttribute("aria-pressed", button.dataset.choice === answersOf(progress.at)[criteria[index]]);
      button.disabled = hasIdenticalReports(progress.at) && button.dataset.choice !== "same";
    }
  });
  find("#place").textContent = `Case ${progress.at + 1} of ${cases.length}`;
  find("#count").textContent = `${rated} rated`;
  find("progress").value = rated;
  find("#empty").hidden = true;
  find("#finished").hidden = rated < cases.length;
  find("#previous").disabled = progress.at === 0;
  find("#next").disabled = progress.at === cases.length - 1;
  find("#unrated").disabled = rated === cases.length;
}

function goToCase(index) {
  progress.at = clamp(index, 0, cases.length - 1);
  focusQuestion(criteria.findIndex((criterion) => !answersOf(progress.at)[criterion]));
  storeProgress(rater, progress);
  scrollTo(0, 0);
  pointToHiddenText();
}

// Says that there is more to read while the end of a report lies behind the questions.
function pointToHiddenText() {
  const ends = all(".report p", cases[progress.at]).map((report) => report.getBoundingClientRect().bottom);
  find("#more").hidden = Math.max(...ends) <= find("footer").getBoundingClientRect().top;
}

function focusQuestion(index) {
  activeQuestion = Math.max(index, 0);
  refresh();
}

function goToUnrated() {
  const later = cases.map((_, step) => (progress.at + 1 + step) % cases.length);
  goToCase(later.find((index) => !isRated(index)) ?? progress.at);
}

function answer(question, choice) {
  const wasRated = isRated(progress.at);
  const recorded = hasIdenticalReports(progress.at) ? "same" : choice;
  progress.answers[progress.at + 1] = { ...answersOf(progress.at), [criteria[question]]: recorded };
  storeProgress(rater, progress);
  if (isRated(progress.at) && !wasRated) {
    document.activeElement.blur(); // Otherwise Space would press the same button for an unread case.
    goToUnrated();
  } else focusQuestion((question + 1) % questions.length);
}

// Shows the answers that the same rater has just given in another tab.
function followOtherTab(event) {
  if (event.key !== progressKey(rater) || !event.newValue) return;
  progress.answers = JSON.parse(event.newValue).answers;
  refresh();
}

function save() {
  const ratings = Object.entries(progress.answers).map(([number, choices]) => ({ case: +number, ...choices }));
  find("#empty").hidden = ratings.length > 0;
  if (!ratings.length) return;
  const text = JSON.stringify({ format: +format, review, rater, ratings }, null, 1);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  link.download = `${rater.replace(/[^\p{L}\p{N}]+/gu, "_")}-${review.slice(0, 6)}.ratings.json`;
  link.click();
}

// The up and down arrows are left to the browser, so that they scroll.
const RATING_KEYS = {
  1: () => answer(activeQuestion, "1"),
  2: () => answer(activeQuestion, "2"),
  s: () => answer(activeQuestion, "same"),
  q: () => focusQuestion((activeQuestion + 1) % questions.length),
  arrowleft: () => goToCase(progress.at - 1),
  arrowright: () => goToCase(progress.at + 1),
  u: goToUnrated,
  z: () => enlarge(cases[progress.at].querySelector("img")),
  d: save,
};

addEventListener("keydown", (event) => {
  // A key pressed behind an enlarged image would rate a case unseen, and so would a key held down.
  const action = (viewer.open ? VIEWER_KEYS : RATING_KEYS)[event.key?.toLowerCase()];
  if (!action || find("#work").hidden || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (viewer.open || !event.repeat) action(event);
});
questions.forEach((question, index) => {
  for (const button of all("button", question)) {
    button.onclick = (event) => {
      if (event.detail) button.blur(); // A click must leave no button for Space or Enter to press.
      if (event.detail < 2) answer(index, button.dataset.choice);
    };
  }
});
addEventListener("scroll", pointToHiddenText);
addEventListener("resize", pointToHiddenText);
find("#more").onclick = () => {
  find("#more").blur();
  scrollBy(0, find("footer").getBoundingClientRect().top / 2);
};
find("#previous").onclick = RATING_KEYS.arrowleft;
find("#next").onclick = RATING_KEYS.arrowright;
find("#unrated").onclick = goToUnrated;
find("#save").onclick = save;
