// Changing the bars: with the pointer, with the keyboard, and with the tools above the lanes.

import { dragged, tidied } from "./bars.js";
import { byId, element } from "./dom.js";
import { amend, can, edit, travel } from "./draft.js";
import { fail, forgive } from "./errors.js";
import { keptFrames, shownFrames } from "./lanes.js";
import { seek } from "./player.js";
import { set, state, watch } from "./state.js";

const HANDLE_PIXELS = 7;
const NEW_BAR_SECONDS = 1;
const CURSOR_FRAMES = 6;
const DIRECTIONS = { ArrowLeft: -1, ArrowRight: 1 };

function frameAt(event) {
  const box = byId("tracks").getBoundingClientRect();
  return ((event.clientX - box.left) / box.width) * shownFrames();
}

const draftTime = (frame) => (Math.round(frame) - keptFrames()) / state.studio.fps;
const commit = (bars, before) => edit({ bars: tidied(bars, state.draft.seconds) }, before);

function focusBar(key, time) {
  const index = state.draft.bars.findIndex((bar) => bar.key === key && bar.start <= time && time <= bar.end);
  byId("tracks")
    .querySelector(index < 0 ? `[data-key="${key}"]` : `[data-index="${index}"]`)
    ?.focus();
}

function followPointer(event, onMove, onEnd = () => {}) {
  const tracks = byId("tracks");
  event.preventDefault();
  tracks.setPointerCapture(event.pointerId);
  tracks.onpointermove = onMove;
  tracks.onlostpointercapture = () => {
    tracks.onpointermove = tracks.onlostpointercapture = null;
    onEnd();
  };
}

function partAt(event) {
  const box = event.target.getBoundingClientRect();
  const handle = Math.min(HANDLE_PIXELS, 0.3 * box.width);
  if (event.clientX < box.left + handle) return "start";
  return event.clientX > box.right - handle ? "end" : "whole";
}

function press(event) {
  if (event.button || state.isRecording) return;
  if (state.chosen) {
    const toPointer = (moved) => seek(Math.floor(frameAt(moved)));
    toPointer(event);
    followPointer(event, toPointer);
    return;
  }
  const [before, key, from] = [state.draft, event.target.closest(".lane")?.dataset.key, draftTime(frameAt(event))];
  if (!key || from < 0 || from > before.seconds) return;
  const [index, part] = [Number(event.target.dataset.index ?? before.bars.length), partAt(event)];
  const held = before.bars[index];
  let bar = held ?? { key, start: from, end: from + NEW_BAR_SECONDS };
  const bars = () => before.bars.toSpliced(index, 1, bar);

  function move(moved) {
    const to = Math.min(Math.max(draftTime(frameAt(moved)), 0), before.seconds);
    if (held) bar = dragged(held, part, to - from, before.seconds, 1 / state.studio.fps);
    else if (to !== from) bar = { key, start: Math.min(from, to), end: Math.max(from, to) };
    else return;
    amend({ bars: bars() });
  }
  followPointer(event, move, () => {
    commit(bars(), before);
    focusBar(key, (bar.start + Math.min(bar.end, before.seconds)) / 2);
  });
}

/** True if the key meant something here. */
function type(event) {
  const { fps, keys } = state.studio;
  const { bars, seconds } = state.draft;
  const [key, index] = [event.target.closest(".lane").dataset.key, Number(event.target.dataset.index)];
  const [bar, direction] = [bars[index], DIRECTIONS[event.key]];
  const cursor = Math.min(Math.max(draftTime(state.frame), 0), seconds);
  if (event.key === "ArrowUp" || event.key === "ArrowDown") {
    const names = Object.keys(keys);
    focusBar(names.at((names.indexOf(key) + (event.key === "ArrowUp" ? -1 : 1)) % names.length), -1);
  } else if (bar && direction) {
    const moved = dragged(bar, event.shiftKey ? "end" : "whole", direction / fps, seconds, 1 / fps);
    commit(bars.with(index, moved));
    focusBar(key, (moved.start + moved.end) / 2);
  } else if (bar && (event.key === "Delete" || event.key === "Backspace")) {
    commit(bars.toSpliced(index, 1));
    focusBar(key, -1);
  } else if (direction) {
    const frame = cursor * fps + direction * (event.shiftKey ? 1 : CURSOR_FRAMES);
    set({ frame: keptFrames() + Math.min(Math.max(frame, 0), seconds * fps) });
  } else if (!bar && event.key === "Enter") {
    commit([...bars, { key, start: cursor, end: cursor + NEW_BAR_SECONDS }]);
    focusBar(key, cursor + 0.001);
  } else return false;
  return true;
}

/** Bars that reach the end stay at the end. */
function changeLength() {
  const { fps, most_seconds } = state.studio;
  const seconds = Math.round(Number(byId("seconds").value.replace(",", ".")) * fps) / fps;
  if (!(seconds > 0 && seconds <= most_seconds)) {
    fail("length", new Error(`The length must be a number of seconds, above 0 and up to ${most_seconds}.`), "seconds");
    return;
  }
  const isAtTheEnd = (bar) => bar.end > state.draft.seconds - 0.001;
  const bars = state.draft.bars.map((bar) => (isAtTheEnd(bar) ? { ...bar, end: seconds } : bar));
  edit({ seconds, num_frames: null, bars: tidied(bars, seconds) });
}

export function allowEditing() {
  const tracks = byId("tracks");
  tracks.onpointerdown = press;
  tracks.onkeydown = (event) => {
    if (!(state.chosen || event.ctrlKey || event.metaKey || event.altKey) && type(event)) event.preventDefault();
  };
  tracks.oncontextmenu = (event) => {
    if (!event.target.dataset.index) return;
    event.preventDefault();
    commit(state.draft.bars.toSpliced(Number(event.target.dataset.index), 1));
  };
  for (const [name, keys] of Object.entries(state.studio.presets)) {
    const onclick = () => commit(keys.map((key) => ({ key, start: 0, end: state.draft.seconds })));
    byId("presets").append(element("button", { type: "button", title: "Hold this throughout", onclick }, name));
  }
  byId("seconds").onchange = changeLength;
  for (const direction of ["undo", "redo"]) byId(direction).onclick = () => travel(direction);
  watch(["draft"], () => {
    forgive("length");
    byId("seconds").value = Number(state.draft.seconds.toFixed(2));
    for (const direction of ["undo", "redo"]) byId(direction).disabled = !can(direction);
  });
}
