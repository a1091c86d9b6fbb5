"use strict";
// A link to a folded table opens it.
for (const link of document.querySelectorAll(".paper a")) {
  link.onclick = () => (document.querySelector(link.hash).open = true);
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
