// Connects to the server, and starts each part of the page.

import { post, takeTokenFrom, whyRefused } from "./api.js";
import { allowDirecting } from "./directing.js";
import { byId } from "./dom.js";
import { restoreDraft } from "./draft.js";
import { allowEditing } from "./editing.js";
import { showErrors } from "./errors.js";
import { allowFiles } from "./files.js";
import { showLanes } from "./lanes.js";
import { keepPictureCropped } from "./picture.js";
import { keepDraftPlanned, keepTakeExplained } from "./planning.js";
import { allowPlaying } from "./player.js";
import { allowRecording } from "./recorder.js";
import { showRemarks } from "./remarks.js";
import { allowShortcuts } from "./shortcuts.js";
import { showShot } from "./shot.js";
import { showStage } from "./stage.js";
import { set } from "./state.js";
import { showTakes } from "./takes.js";

const RETRY_MS = 1000;

/** So that it is not in the history, or in a link that is passed on. */
function takeTokenFromAddress() {
  if (takeTokenFrom(location.hash)) history.replaceState(null, "", location.pathname);
}

async function connect() {
  for (;;) {
    try {
      return await post("studio");
    } catch (error) {
      byId("connection").textContent = whyRefused(error);
      byId("connection").className = "waiting";
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}

takeTokenFromAddress();
addEventListener("hashchange", () => {
  takeTokenFromAddress();
  location.reload();
});
byId("ask-token").onsubmit = () => {
  const given = byId("token").value.trim();
  takeTokenFrom(given) || takeTokenFrom(`token=${encodeURIComponent(given)}`);
  location.reload();
};

const studio = await connect();
set({ studio });
Object.assign(byId("notice"), { textContent: studio.notice, hidden: !studio.notice });
restoreDraft();
showErrors();
showShot();
showLanes();
showRemarks();
keepDraftPlanned();
keepTakeExplained();
allowEditing();
allowRecording();
allowPlaying();
allowDirecting();
allowFiles();
allowShortcuts();
showStage();
await Promise.all([keepPictureCropped(), showTakes()]);
