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

function rulerMarks() {
  const { fps } = state.studio;
  return Array.from({ length: Math.ceil(shownFrames() / fps) }, (_, second) =>
    element("span", { style: { left: percent(second * fps) } }, `${second} s`),
  );
}

/** The elements stay as they are unless they would look otherwise, and the focus stays in any case. */
function fill(container, children) {
  const isSame = (child, index) => child.isEqualNode(container.children[index]);
  if (children.length === container.children.length && children.every(isSame)) return;
  const focused = container.querySelector(":focus");
  container.replaceChildren(...children);
  if (!focused) return;
  (container.querySelector(`[data-index="${focused.dataset.index}"]`) ?? container).focus({ preventScroll: true });
}

function barsIn(key, fixedBars) {
  const own = state.chosen ? [] : shifted(state.draft.bars, keptFrames() / state.studio.fps);
  const editable = own.flatMap((bar, index) => {
    if (bar.key !== key) return [];
    const title = `${state.studio.keys[key]}, ${bar.start.toFixed(2)} to ${bar.end.toFixed(2)} s`;
    return element("button", {
      type: "button",
      className: "bar",
      title,
      dataset: { index },
      style: across(framesOf(bar)),
    });
  });
  const fixed = fixedBars.filter((bar) => bar.key === key);
  return [...fixed.map((bar) => element("div", { className: "bar", style: across(framesOf(bar)) })), ...editable];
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

const spansOf = (items) =>
  items.map(({ frames, words, title = words, className = "" }) =>
    element("span", { className, title, style: across(frames) }, ...(className === "slight" ? [] : shortenable(words))),
  );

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
  const { fps } = state.studio;
  const [tracks, lanes, cut] = [byId("tracks"), shownLanes(), keptFrames()];
  const end = cut + state.draft.seconds * fps;
  tracks.classList.toggle("editing", !state.chosen);
  tracks.classList.toggle("recording", state.isRecording);
  tracks.style.minWidth = `${(shownFrames() / fps) * LEAST_PIXELS_A_SECOND}px`;
  for (const lane of tracks.querySelectorAll(".lane")) {
    lane.tabIndex = state.chosen ? -1 : 0;
    fill(lane, barsIn(lane.dataset.key, lanes.bars));
  }
  fill(byId("ruler"), rulerMarks());
  fill(byId("clauses"), spansOf(lanes.clauses));
  fill(byId("marks"), spansOf(marks(lanes.losses)));
  fill(byId("overlays"), [
    slotGrid(lanes.slot_starts),
    ...lanes.joins.map((frame) => over("join", [frame, frame])),
    ...lanes.losses.filter((loss) => loss.is_lost_input).map(({ frames }) => over("lost", frames)),
    ...(cut ? [over("kept", [0, cut], "kept")] : []),
    ...(!state.chosen && shownFrames() - end > 1 ? [over("padding", [end, shownFrames()], "padding")] : []),
  ]);
  byId("marks-name").textContent = state.chosen ? "the verdict" : "what is lost";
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
  for (const [key, words] of Object.entries(state.studio.keys)) {
    const hand = CAMERA_KEYS.includes(key) ? "camera" : "";
    byId("clauses-name").before(element("div", { className: hand }, element("kbd", {}, key), words));
    byId("clauses").before(
      element("div", { className: `track lane ${hand}`, dataset: { key }, role: "group", ariaLabel: words }),
    );
  }
  watch(["draft", "plan", "chosen", "lanes", "verdicts", "isRecording"], draw);
  watch(["frame"], followPlayhead);
}
