// Making the timeline by playing it. Keys count by their place on the keyboard, whatever is printed on them.

import { tidied } from "./bars.js";
import { byId, element } from "./dom.js";
import { amend, edit } from "./draft.js";
import { keptFrames } from "./lanes.js";
import { set, state } from "./state.js";

const COUNT_FROM = 3;
const COUNT_MS = 700;
const TICK_MS = 40;
const AFTERMATH_MS = 1500;
const ARROWS = { ArrowLeft: "J", ArrowRight: "L", ArrowUp: "K", ArrowDown: "I" };
const ARROW_SIGNS = { J: "←", L: "→", K: "↑", I: "↓" };

let recording = null;

function keyOf(code) {
  const key = ARROWS[code] ?? code.replace(/^Key/, "");
  return Object.hasOwn(state.studio.keys, key) ? key : null;
}

const secondsAt = (time) => (time - recording.startsAt) / 1000;
const barOf = ([code, start], end) => ({ key: keyOf(code), start, end });

function barsAt(time) {
  const open = [...recording.down].map((press) => barOf(press, secondsAt(time)));
  return tidied([...recording.bars, ...open], recording.before.seconds);
}

function release(code, time) {
  if (!recording.down.has(code)) return;
  recording.bars.push(barOf([code, recording.down.get(code)], secondsAt(time)));
  recording.down.delete(code);
}

/** No key-up comes for a key that is let go in another window, or under macOS's Command. */
function releaseAll(event) {
  for (const code of [...recording.down.keys()]) release(code, event.timeStamp);
}

function onKey(event) {
  event.stopPropagation();
  if (event.key === "Meta") releaseAll(event);
  if (event.metaKey) return;
  event.preventDefault();
  if (event.type === "keyup") release(event.code, event.timeStamp);
  else if (event.key === "Escape") stop();
  else if (keyOf(event.code) && !recording.down.has(event.code))
    recording.down.set(event.code, secondsAt(event.timeStamp));
}

function tick() {
  const seconds = secondsAt(performance.now());
  const held = [...recording.down.keys()].map(keyOf);
  for (const cap of byId("keycaps").children) cap.classList.toggle("down", held.includes(cap.dataset.key));
  byId("countdown").textContent = seconds < 0 ? Math.ceil((-seconds * 1000) / COUNT_MS) : `${seconds.toFixed(1)} s`;
  if (seconds >= recording.before.seconds) stop();
  else if (seconds >= 0) {
    amend({ bars: barsAt(performance.now()) });
    set({ frame: keptFrames() + seconds * state.studio.fps });
  }
}

export function startRecording() {
  if (recording) return;
  const listening = new AbortController();
  const startsAt = performance.now() + COUNT_FROM * COUNT_MS;
  recording = {
    startsAt,
    before: state.draft,
    bars: [],
    down: new Map(),
    listening,
    timer: setInterval(tick, TICK_MS),
  };
  for (const type of ["keydown", "keyup"]) addEventListener(type, onKey, { capture: true, signal: listening.signal });
  addEventListener("blur", releaseAll, { signal: listening.signal });
  addEventListener("pagehide", stop, { signal: listening.signal });
  show(true);
  tick();
}

/** If nothing was played, the bars that were there stay. */
function stop() {
  const { before, listening, timer } = recording;
  const bars = barsAt(performance.now());
  clearInterval(timer);
  listening.abort();
  recording = null;
  edit({ bars: bars.length ? bars : before.bars }, before);
  show(false);
  // Keys that are still held must not now act on whatever has the focus.
  addEventListener("keydown", ignoreRepeat, { capture: true, signal: AbortSignal.timeout(AFTERMATH_MS) });
}

function ignoreRepeat(event) {
  if (!event.repeat) return;
  event.stopPropagation();
  event.preventDefault();
}

function show(isRecording) {
  byId("recording").hidden = !isRecording;
  byId("record").textContent = isRecording ? "Stop" : "Play the keys";
  for (const part of document.querySelectorAll("#shot, nav, #editing-tools > :not(#record)")) part.inert = isRecording;
  set({ isRecording, chosen: null, frame: keptFrames() });
}

export function allowRecording() {
  for (const key of Object.keys(state.studio.keys)) {
    const sign = element("small", {}, ARROW_SIGNS[key] ?? "");
    byId("keycaps").append(element("kbd", { dataset: { key }, style: { gridArea: key } }, key, sign));
  }
  byId("record").onclick = () => (recording ? stop() : startRecording());
}
