// Keys that work anywhere on the page.

import { isTyping } from "./dom.js";
import { travel } from "./draft.js";
import { seek, togglePlaying } from "./player.js";
import { startRecording } from "./recorder.js";
import { generate } from "./shot.js";
import { set, state } from "./state.js";

function actionFor(event) {
  const [key, isCommand] = [event.key.toLowerCase(), event.ctrlKey || event.metaKey];
  if (isCommand && key === "enter") return () => generate(event.shiftKey ? 4 : 1);
  if (isTyping(event) || event.altKey) return null;
  if (isCommand) {
    const direction = { z: event.shiftKey ? "redo" : "undo", y: "redo" }[key];
    return direction && !state.chosen ? () => travel(direction) : null;
  }
  if (!state.chosen) return event.code === "KeyR" ? startRecording : null;
  const frames = event.shiftKey ? state.studio.fps : 1;
  return {
    " ": event.target.matches("button:not(.take, #generate, #generate-four)") ? null : togglePlaying,
    arrowleft: () => seek(state.frame - frames),
    arrowright: () => seek(state.frame + frames),
    escape: () => set({ chosen: null }),
  }[key];
}

export function allowShortcuts() {
  addEventListener("keydown", (event) => {
    const action = !event.defaultPrevented && !document.querySelector("dialog[open]") && actionFor(event);
    if (!action) return;
    event.preventDefault();
    action();
  });
}
