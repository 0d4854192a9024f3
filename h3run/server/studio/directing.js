// What can be done with the take that is shown: cut it, copy it, download it, delete it.

import { blobAt, get } from "./api.js";
import { tidied } from "./bars.js";
import { byId, download } from "./dom.js";
import { replaceDraft } from "./draft.js";
import { attempt, fail } from "./errors.js";
import { openTimeline } from "./files.js";
import { lastFrame } from "./player.js";
import { deleteTake, otherSeeds } from "./stage.js";
import { set, state, takeNamed, watch } from "./state.js";

const SUFFIXES = { content: ".mp4", record: ".run.json", timeline: ".json" };

/** The frame that shows is the last that is kept. */
function cut(isRetake) {
  const [id, frames] = [state.chosen, state.frame + 1];
  return attempt("stage", "stage", async () => {
    const draft = await get(`videos/${id}/draft?frames=${frames}&retake=${isRetake}`);
    const { bars, seconds, settings, notes, other_settings: otherSettings } = draft;
    replaceDraft({ parent: { id, frames, otherSettings }, bars: tidied(bars, seconds), seconds, ...settings });
    if (notes.length) fail("file", new Error(notes.join("\n")), "file");
    byId("record").focus();
  });
}

function showChoices() {
  const take = takeNamed(state.chosen);
  byId("transport").hidden = !take;
  for (const control of byId("transport").querySelectorAll(":is(button, input):not(#delete, #compare)")) {
    control.disabled = take?.status !== "completed";
  }
  byId("retake").disabled ||= !state.lanes || state.frame >= lastFrame();
  byId("compare").hidden = otherSeeds().length < 2;
  byId("compare").textContent = state.sideBySide ? "Show alone" : "Side by side";
}

export function allowDirecting() {
  byId("retake").onclick = () => cut(true);
  byId("continue").onclick = () => cut(false);
  byId("compare").onclick = () => set({ sideBySide: !state.sideBySide });
  byId("copy").onclick = () =>
    attempt("stage", "stage", async () => openTimeline(await blobAt(`videos/${state.chosen}/timeline`)));
  for (const button of document.querySelectorAll("[data-download]")) {
    const part = button.dataset.download;
    button.onclick = () =>
      attempt("stage", "stage", async () =>
        download(state.chosen + SUFFIXES[part], await blobAt(`videos/${state.chosen}/${part}`)),
      );
  }
  byId("delete").onclick = () => {
    const [dialog, id] = [byId("ask-delete"), state.chosen];
    dialog.returnValue = "keep";
    dialog.onclose = () => dialog.returnValue === "delete" && deleteTake(id);
    dialog.showModal();
  };
  watch(["chosen", "takes", "lanes", "frame", "sideBySide"], showChoices);
}
