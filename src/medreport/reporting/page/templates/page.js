"use strict";
// The address of a table opens it, whether it is followed or reloaded. Opening a table gives it its address.
function openAddressedTable() {
  const table = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  if (!table?.matches("details")) return;
  table.open = true;
  table.scrollIntoView();
}
addEventListener("hashchange", openAddressedTable);
addEventListener("load", openAddressedTable);
for (const link of document.querySelectorAll(".paper a")) {
  link.onclick = () => (document.querySelector(link.hash).open = true); // The address may be this one already.
}
for (const table of document.querySelectorAll("details[id]")) {
  table.querySelector("summary").onclick = () => {
    history.replaceState(null, "", table.open ? "#tables" : `#${table.id}`);
  };
}
for (const button of document.querySelectorAll("[data-copy]")) {
  const status = button.parentElement.querySelector("[role=status]");
  button.onclick = () =>
    navigator.clipboard.writeText(decodeURIComponent(button.dataset.copy)).then(
      () => (status.textContent = "Copied, with all its columns."),
      () => (status.textContent = "The browser did not allow copying. Download the CSV instead."),
    );
}
// A sentence shows its own Grad-CAM while it is pointed at or has the focus.
for (const pair of document.querySelectorAll(".pair")) {
  const sentences = [...pair.querySelectorAll("[data-heat]")];
  if (!sentences.length) continue;
  const image = pair.querySelector("img");
  const caption = pair.querySelector("figcaption");
  const whole = { heat: image.src, name: caption.textContent };
  const show = (chosen) => {
    const index = sentences.indexOf(chosen);
    image.src = index < 0 ? whole.heat : chosen.dataset.heat;
    caption.textContent = index < 0 ? whole.name : `Grad-CAM: sentence ${index + 1}`;
    for (const sentence of sentences) sentence.classList.toggle("shown", sentence === chosen);
  };
  for (const sentence of sentences) {
    sentence.onmouseenter = sentence.onfocus = () => show(sentence);
    sentence.onmouseleave = () => show(document.activeElement);
    sentence.onblur = () => show(null);
  }
}
