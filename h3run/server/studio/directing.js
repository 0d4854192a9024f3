// What can be done with the take that is shown: cut it, copy it, download it, delete it.

import { blobAt } from "./api.js";
import { shifted, tidied } from "./bars.js";
import { byId, download } from "./dom.js";
import { replaceDraft } from "./draft.js";
import { attempt } from "./errors.js";
import { openTimeline } from "./files.js";
import { lastFrame } from "./player.js";
import { deleteTake, otherSeeds } from "./stage.js";
import { set, state, takeNamed, watch } from "./state.js";

const SUFFIXES = { content: ".mp4", record: ".run.json", timeline: ".json" };

/** The frame that shows is the last that is kept. */
function cut(keepsKeys) {
  const { fps, pass_frames } = state.studio;
  const [take, frames] = [takeNamed(state.chosen), state.frame + 1];
  const seconds = (keepsKeys ? take.frames - frames : pass_frames - 1) / fps;
  const bars = keepsKeys ? tidied(shifted(state.lanes.bars, -frames / fps), seconds) : [];
  const seed = String(Number.isSafeInteger(take.seed) ? take.seed + Number(keepsKeys) : 0);
  replaceDraft({ parent: { id: take.id, frames }, bars, seconds, prompt: take.prompt, seed });
  byId("record").focus();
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
