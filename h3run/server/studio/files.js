// Timeline files, and whatever is dropped or pasted on the page.

import { post } from "./api.js";
import { tidied } from "./bars.js";
import { byId, download } from "./dom.js";
import { edit, replaceDraft, timelineOf } from "./draft.js";
import { fail, forgive } from "./errors.js";
import { blobOf, choosePicture } from "./picture.js";
import { set, state, watch } from "./state.js";

export async function openTimeline(file) {
  const { bars, seconds, settings, notes, first_frame: image } = await post("studio/timeline", file);
  const inside = String(image).match(/^data:([^;,]*)[^,]*;base64,(.*)/is);
  // While a take is being drafted, a file with no image of its own gives that take its keys.
  const parent = inside ? null : state.draft.parent;
  replaceDraft({
    bars: tidied(bars, seconds),
    seconds,
    parent,
    ...settings,
    ...(parent && { width: null, height: null }),
  });
  if (inside) await choosePicture(blobOf(inside[2], inside[1]));
  else if (image && !parent)
    notes.push(`This timeline starts from ${image}. A page cannot open that itself: drop it here.`);
  if (notes.length) fail("file", new Error(notes.join("\n")), "file");
}

async function open(file) {
  if (state.isRecording) return;
  if (/\.json$/i.test(file.name)) {
    set({ chosen: null });
    await openTimeline(file).catch((error) => fail("file", new Error(`${file.name}: ${error.message}`), "file"));
    return;
  }
  edit({ parent: null });
  set({ chosen: null });
  await choosePicture(file);
}

const asDataUrl = (blob) =>
  new Promise((resolve) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result) });
    reader.readAsDataURL(blob);
  });

async function save() {
  const { draft, picture } = state;
  const first_frame = picture && !draft.parent ? await asDataUrl(picture) : undefined;
  const timeline = { prompt: draft.prompt.trim() ? draft.prompt : undefined, ...timelineOf(draft), first_frame };
  download("timeline.json", new Blob([JSON.stringify(timeline, null, 1)], { type: "application/json" }));
}

export function allowFiles() {
  const openAll = async (files) => {
    for (const file of [...files]) await open(file);
  };
  byId("save").onclick = save;
  byId("timeline-file").onchange = async ({ target }) => {
    await openAll(target.files);
    target.value = "";
  };
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop") openAll(event.dataTransfer.files);
    });
  }
  addEventListener("paste", ({ clipboardData }) => {
    if (!clipboardData.types.includes("text/plain")) openAll(clipboardData.files);
  });
  watch(["draft", "picture"], () => forgive("file"));
}
