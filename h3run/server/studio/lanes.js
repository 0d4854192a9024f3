// Draws the lanes: the keys, the slots, the joins, the clauses, and under them the losses or the verdicts.

import { shifted, tidied } from "./bars.js";
import { byId, element } from "./dom.js";
import { state, watch } from "./state.js";

const LEAST_PIXELS_A_SECOND = 60;
const CAMERA_KEYS = "IJKLF";

export const keptFrames = () => (state.chosen ? 0 : (state.draft.parent?.frames ?? 0));

export function shownFrames() {
  if (state.chosen) return state.lanes?.frames ?? state.studio.pass_frames;
  return Math.max(state.plan?.frames ?? 0, keptFrames() + state.draft.seconds * state.studio.fps);
}

const percent = (frames) => `${(100 * frames) / shownFrames()}%`;
const across = ([start, end]) => ({ left: percent(start), width: percent(end - start) });
const framesOf = (bar) => [bar.start * state.studio.fps, bar.end * state.studio.fps];
const over = (className, frames, ...text) =>
  element("div", { className: `over ${className}`, style: across(frames) }, ...text);

/** A take's own lanes, or the draft's after those of the frames that it keeps. */
function shownLanes() {
  const empty = { slot_starts: [], joins: [], bars: [], clauses: [], losses: [] };
  if (state.chosen) return state.lanes ?? empty;
  const [before, own, cut] = [state.lanes ?? empty, state.plan ?? empty, keptFrames()];
  const kept = before.clauses.filter(({ frames }) => frames[0] < cut);
  return {
    slot_starts: own.slot_starts,
    joins: [...before.joins.filter((frame) => frame < cut), ...own.joins],
    bars: tidied(before.bars, cut / state.studio.fps),
    clauses: [...kept.map((it) => ({ ...it, frames: [it.frames[0], Math.min(it.frames[1], cut)] })), ...own.clauses],
    losses: own.losses,
  };
}

function ruler() {
  const { fps } = state.studio;
  const marks = Array.from({ length: Math.ceil(shownFrames() / fps) }, (_, second) =>
    element("span", { style: { left: percent(second * fps) } }, `${second} s`),
  );
  return element("div", { className: "track ruler" }, ...marks);
}

function lane(key, fixedBars) {
  const own = state.chosen ? [] : shifted(state.draft.bars, keptFrames() / state.studio.fps);
  const words = state.studio.keys[key];
  const editable = own.flatMap((bar, index) => {
    if (bar.key !== key) return [];
    const title = `${words}, ${bar.start.toFixed(2)} to ${bar.end.toFixed(2)} s`;
    return element("button", {
      type: "button",
      className: "bar",
      title,
      dataset: { index },
      style: across(framesOf(bar)),
    });
  });
  const fixed = fixedBars.filter((bar) => bar.key === key);
  const made = element(
    "div",
    {
      className: `track lane ${CAMERA_KEYS.includes(key) ? "camera" : ""}`,
      dataset: { key },
      role: "group",
      ariaLabel: words,
    },
    ...fixed.map((bar) => element("div", { className: "bar", style: across(framesOf(bar)) })),
    ...editable,
  );
  if (!state.chosen) made.tabIndex = 0;
  return made;
}

function slotGrid(starts) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("class", "over");
  svg.setAttribute("viewBox", `0 0 ${shownFrames()} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  path.setAttribute("d", starts.map((frame) => `M${frame} 0V1`).join(""));
  svg.append(path);
  return svg;
}

/** Where there is little room, the words that every clause starts with give way. */
function shortenable(words) {
  const [, start = "", rest] = words.match(/^(the man (?:stands still, )?)?(.*)/s);
  return [element("small", {}, start), rest];
}

function wordsTrack(id, items) {
  const spans = items.map(({ frames, words, title = words, className = "" }) =>
    element("span", { className, title, style: across(frames) }, ...(className === "slight" ? [] : shortenable(words))),
  );
  return element("div", { id, className: "track words" }, ...spans);
}

function marks(losses) {
  if (!state.chosen) {
    return losses.toReversed().map((loss) => ({ ...loss, className: loss.is_lost_input ? "fail" : "slight" }));
  }
  return (state.verdicts?.stretches ?? []).map(({ frames, verdict, findings, motion }) => ({
    frames,
    className: verdict,
    words:
      verdict === "undecidable"
        ? findings.find((it) => it.verdict === verdict).reason
        : `${verdict}: ${motion?.words ?? "a cut"}`,
    title: findings.map(({ action, reason }) => `${action}: ${reason}`).join("\n"),
  }));
}

function draw() {
  const { fps, keys } = state.studio;
  const [tracks, lanes, cut] = [byId("tracks"), shownLanes(), keptFrames()];
  const focused = tracks.contains(document.activeElement) ? document.activeElement.dataset : null;
  const end = cut + state.draft.seconds * fps;
  tracks.classList.toggle("editing", !state.chosen);
  tracks.classList.toggle("recording", state.isRecording);
  tracks.style.minWidth = `${(shownFrames() / fps) * LEAST_PIXELS_A_SECOND}px`;
  tracks.replaceChildren(
    ruler(),
    ...Object.keys(keys).map((key) => lane(key, lanes.bars)),
    wordsTrack("clauses", lanes.clauses),
    wordsTrack("marks", marks(lanes.losses)),
    slotGrid(lanes.slot_starts),
    ...lanes.joins.map((frame) => over("join", [frame, frame])),
    ...lanes.losses.filter((loss) => loss.is_lost_input).map(({ frames }) => over("lost", frames)),
    ...(cut ? [over("kept", [0, cut], "kept")] : []),
    ...(!state.chosen && shownFrames() - end > 1 ? [over("padding", [end, shownFrames()], "padding")] : []),
    element("div", { id: "playhead", className: "over" }),
  );
  byId("lane-names").lastChild.textContent = state.chosen ? "the verdict" : "what is lost";
  if (focused) {
    const selector = focused.key ? `[data-key="${focused.key}"]` : `[data-index="${focused.index}"]`;
    tracks.querySelector(selector)?.focus({ preventScroll: true });
  }
  placePlayhead();
}

function placePlayhead() {
  byId("playhead").style.left = percent(state.frame + (state.chosen ? 0.5 : 0));
}

function followPlayhead() {
  placePlayhead();
  const [scroller, x] = [byId("scroller"), byId("playhead").offsetLeft];
  if (x < scroller.scrollLeft || x > scroller.scrollLeft + scroller.clientWidth) scroller.scrollLeft = x - 60;
}

export function showLanes() {
  const names = Object.entries(state.studio.keys).map(([key, words]) =>
    element("div", { className: CAMERA_KEYS.includes(key) ? "camera" : "" }, element("kbd", {}, key), words),
  );
  byId("lane-names").append(element("div"), ...names, element("div", {}, "the model is told"), element("div"));
  watch(["draft", "plan", "chosen", "lanes", "verdicts", "isRecording"], draw);
  watch(["frame"], followPlayhead);
}
