// A take on its way: its place or its progress, a rough picture, and each pass that is finished.

import { blobAt, keptAddresses } from "./api.js";
import { element } from "./dom.js";
import { statusOf } from "./takes.js";

const SLOTS_A_SECOND = 7;
const MOST_PASSES_SHOWN = 6;
const passAt = keptAddresses(4 * MOST_PASSES_SHOWN);

/** The sketch has one picture for each slot, one under another. */
function animate(canvas, sketch, aspect) {
  if (!canvas.isConnected) return;
  if (sketch.image) {
    const { width, height: all } = sketch.image;
    const height = Math.round(width / aspect);
    const slot = Math.floor((performance.now() / 1000) * SLOTS_A_SECOND) % (all / height);
    Object.assign(canvas, { width, height });
    canvas.getContext("2d").drawImage(sketch.image, 0, -slot * height);
  }
  requestAnimationFrame(() => animate(canvas, sketch, aspect));
}

/** Fills a tile, and gives the function that keeps it up to date. */
export function showMaking(tile, { id, size }, cancel) {
  const [canvas, words, bar] = [element("canvas"), element("span"), element("progress", { max: 100 })];
  const passes = element("div", { className: "passes" });
  const button = element("button", { type: "button", onclick: cancel }, "Cancel");
  const [width, height] = size.split("x");
  const sketch = { image: null, number: 0 };
  let passesShown = 0;
  tile.append(canvas, element("div", { className: "making" }, passes, words, button, bar));
  requestAnimationFrame(() => animate(canvas, sketch, width / height));

  // A file that has gone meanwhile belongs to a take that is finished or cancelled.
  const ignore = () => {};
  return (take) => {
    const pass = take.passes > 1 ? `pass ${Math.min(take.passes_done + 1, take.passes)} of ${take.passes}` : "";
    words.textContent = [...new Set([statusOf(take), pass, take.stage])].filter(Boolean).join(" · ");
    bar.value = take.progress;
    if (take.sketches && take.sketches !== sketch.number) {
      sketch.number = take.sketches;
      blobAt(`videos/${id}/sketch`)
        .then(createImageBitmap)
        .then((image) => Object.assign(sketch, { image }), ignore);
    }
    for (
      passesShown = Math.max(passesShown, take.passes_done - MOST_PASSES_SHOWN);
      passesShown < take.passes_done;
      passesShown++
    ) {
      const video = element("video", { muted: true, autoplay: true, loop: true, title: `pass ${passesShown + 1}` });
      passes.replaceChildren(...[...passes.children, video].slice(-MOST_PASSES_SHOWN));
      passAt(`videos/${id}/passes/${passesShown}`).then((src) => Object.assign(video, { src }), ignore);
    }
  };
}
