// The shot that is being edited, with undo. Every change is kept in the browser at once.

import { set, state } from "./state.js";

const MOST_UNDONE = 100;
const SETTINGS = ["steps", "cfg_scale", "width", "height", "num_frames"];

// Each entry has the earlier values of what one edit changed, so undoing a bar leaves a prompt alone.
let history = { undo: [], redo: [] };

export function restoreDraft() {
  const { fps, pass_frames, has_own_scene } = state.studio;
  const prompt = has_own_scene ? "Coloured lights at night." : "";
  const fresh = { parent: null, bars: [], seconds: pass_frames / fps, prompt, seed: "" };
  const kept = JSON.parse(sessionStorage.getItem("draft") ?? localStorage.getItem("draft"));
  history = kept?.history ?? history;
  set({ draft: { ...fresh, ...kept?.draft } });
}

/** With no entry for undo: for typing, which has the browser's own, and for a drag on its way. */
export function amend(changes) {
  set({ draft: { ...state.draft, ...changes } });
  // The first is this tab's own, and the second outlasts it.
  for (const storage of [sessionStorage, localStorage]) {
    try {
      storage.setItem("draft", JSON.stringify({ draft: state.draft, history }));
    } catch {
      storage.setItem("draft", JSON.stringify({ draft: state.draft })); // the history did not fit
    }
  }
}

const valuesIn = (draft, changes) =>
  Object.fromEntries(Object.keys(changes).map((name) => [name, draft[name] ?? null]));

export function edit(changes, before = state.draft) {
  const earlier = valuesIn(before, changes);
  if (JSON.stringify(earlier) !== JSON.stringify(changes)) {
    history = { undo: [...history.undo, earlier].slice(-MOST_UNDONE), redo: [] };
  }
  amend(changes);
}

export const can = (direction) => history[direction].length > 0;

export function travel(direction) {
  const changes = history[direction].pop();
  if (!changes) return;
  history[direction === "undo" ? "redo" : "undo"].push(valuesIn(state.draft, changes));
  amend(changes);
}

/** Start on another shot. Undo brings back the one before. */
export function replaceDraft(fields) {
  const unset = ["parent", "cues", "wording", "pass_frames", ...SETTINGS].map((name) => [name, null]);
  edit({ ...Object.fromEntries(unset), ...fields });
  set({ chosen: null });
}

/** A number goes as it was typed if it is no plain one, so that the server says what is wrong with it. */
function asNumber(typed) {
  const number = Number(typed);
  return Math.abs(number) <= Number.MAX_SAFE_INTEGER ? number : typed;
}

export function numbersOf(draft, names) {
  const given = names.filter((name) => String(draft[name] ?? "").trim());
  return Object.fromEntries(given.map((name) => [name, asNumber(draft[name])]));
}

export function timelineOf(draft) {
  const segments = draft.bars.map(({ key, start, end }) => ({ start, end, keys: key }));
  const last = Math.max(0, ...draft.bars.map((bar) => bar.end));
  if (draft.seconds - last > 0.001) segments.push({ start: last, end: draft.seconds, keys: "" });
  const carried = ["cues", "wording", "pass_frames"].map((name) => [name, draft[name] ?? undefined]);
  return { unit: "seconds", segments, ...Object.fromEntries(carried), ...numbersOf(draft, ["seed", ...SETTINGS]) };
}
