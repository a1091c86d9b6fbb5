// Shows a case's images enlarged, one at a time, to be zoomed and panned by mouse, touch or keyboard.

const viewer = find("#viewer");
const stage = find("#stage");
const enlarged = find("#stage img");
const OPENING_GAIN = 1.5; // An image opens at least this many times as large as it is on the page.
const ZOOM_STEP = 1.5;
const MAX_ZOOM = 12;
const PAN_STEP = 80;

let shownImage = null; // This is the page's own element for the image that is enlarged.
// A zoom of 1 fits the whole image in the stage. x and y are pixels from the stage's centre to the image's.
let view = { zoom: 1, x: 0, y: 0 };
const pointers = new Map(); // It holds the last position of each finger or mouse that is down.

// Returns the width at which the shown image just fits in an element.
const widthToFit = (box) =>
  Math.min(box.clientWidth, (box.clientHeight * shownImage.naturalWidth) / shownImage.naturalHeight);
const imagesOfCase = () => all("img", shownImage.closest(".images"));

// Draws the image. It cannot be moved so far that its edge comes into the stage.
function setView(zoom, x, y) {
  const width = widthToFit(stage) * zoom;
  const height = (width * shownImage.naturalHeight) / shownImage.naturalWidth;
  const spareX = Math.max(width - stage.clientWidth, 0) / 2;
  const spareY = Math.max(height - stage.clientHeight, 0) / 2;
  view = { zoom, x: clamp(x, -spareX, spareX), y: clamp(y, -spareY, spareY) };
  enlarged.style.width = `${width}px`;
  enlarged.style.translate = `calc(${view.x}px - 50%) calc(${view.y}px - 50%)`;
  find("#zoom").textContent = `${zoom.toFixed(1)}×`;
}

const panBy = (x, y) => setView(view.zoom, view.x + x, view.y + y);
const fitImage = () => setView(1, 0, 0);

// Zooms while one point stays in its place. The point is measured from the stage's centre.
function zoomBy(factor, point = { x: 0, y: 0 }) {
  const zoom = clamp(view.zoom * factor, 1, MAX_ZOOM);
  const gain = zoom / view.zoom;
  setView(zoom, point.x + (view.x - point.x) * gain, point.y + (view.y - point.y) * gain);
}

function pointOf(event) {
  const box = stage.getBoundingClientRect();
  return { x: event.clientX - box.left - box.width / 2, y: event.clientY - box.top - box.height / 2 };
}

function enlarge(image) {
  shownImage = image;
  const images = imagesOfCase();
  enlarged.src = image.src;
  find("#image-name").textContent = `${image.alt}, ${images.indexOf(image) + 1} of ${images.length}`;
  find("#next-image").hidden = images.length === 1;
  if (!viewer.open) viewer.showModal();
  setView(Math.max((OPENING_GAIN * widthToFit(image)) / widthToFit(stage), 1), 0, 0);
}

const nextImage = () => imagesOfCase()[imagesOfCase().indexOf(shownImage) + 1];

// One pointer pans, and two pinch.
function followPointer(event) {
  const before = pointers.get(event.pointerId);
  if (!before) return;
  const now = pointOf(event);
  pointers.set(event.pointerId, now);
  const other = [...pointers.values()].find((point) => point !== now);
  if (!other) return panBy(now.x - before.x, now.y - before.y);
  const distance = (point) => Math.max(Math.hypot(point.x - other.x, point.y - other.y), 1);
  zoomBy(distance(now) / distance(before), other);
}

const VIEWER_KEYS = {
  "+": () => zoomBy(ZOOM_STEP),
  "=": () => zoomBy(ZOOM_STEP), // Many keyboards have + on this key, with Shift.
  "-": () => zoomBy(1 / ZOOM_STEP),
  0: fitImage,
  arrowleft: () => panBy(PAN_STEP, 0),
  arrowright: () => panBy(-PAN_STEP, 0),
  arrowup: () => panBy(0, PAN_STEP),
  arrowdown: () => panBy(0, -PAN_STEP),
  z: (event) => {
    if (event.repeat) return;
    if (nextImage()) enlarge(nextImage());
    else viewer.close();
  },
};

stage.onpointerdown = (event) => {
  if (event.button !== 0) return;
  stage.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, pointOf(event));
};
stage.onpointermove = followPointer;
stage.onpointerup = stage.onpointercancel = (event) => pointers.delete(event.pointerId);
stage.onwheel = (event) => {
  event.preventDefault();
  zoomBy(ZOOM_STEP ** clamp(-event.deltaY / 100, -1, 1), pointOf(event));
};
viewer.onclose = () => pointers.clear();
addEventListener("resize", () => viewer.open && panBy(0, 0));
find("#zoom-in").onclick = VIEWER_KEYS["+"];
find("#zoom-out").onclick = VIEWER_KEYS["-"];
find("#fit").onclick = fitImage;
find("#next-image").onclick = () => enlarge(nextImage() ?? imagesOfCase()[0]);
find("#close").onclick = () => viewer.close();
for (const button of all(".images button")) button.onclick = () => enlarge(button.firstElementChild);
