// Under the lanes, in sentences: what is lost of the draft, or what a take got wrong.

import { byId, element } from "./dom.js";
import { inSeconds, state, takeNamed, watch } from "./state.js";

const MOST_SHOWN = 100;
const HOW_TO_EDIT =
  "Drag in a lane to draw a bar, and drag a bar or its ends to change it. Or Tab to a lane: ← → choose the time, " +
  "and Enter adds a bar. On a bar, ← → move it, Shift+← → change its length, and Delete removes it.";

const line = (words, className = "") => element("li", { className }, words);
const placed = (frame, words, className) =>
  element("li", { className }, element("time", {}, inSeconds(frame)), words[0].toUpperCase() + words.slice(1));
const lossLines = (losses) =>
  losses.map((loss) => placed(loss.frames[0], loss.words, loss.is_lost_input ? "fail" : ""));

function ofDraft() {
  if (!state.plan) return [];
  const [lost, slight] = [true, false].map((kind) => state.plan.losses.filter((loss) => loss.is_lost_input === kind));
  const allReach = state.draft.bars.length && !lost.length ? [line("Every key reaches the model.", "pass")] : [];
  const lines = [...lossLines(lost), ...allReach, ...state.plan.notes.map((note) => line(note)), ...lossLines(slight)];
  return [...lines.slice(0, MOST_SHOWN), line(HOW_TO_EDIT)];
}

function ofTake() {
  const findings = (state.verdicts?.stretches ?? []).flatMap(({ frames, findings }) =>
    findings.map((finding) => ({ frame: frames[0], ...finding })),
  );
  const [failed, others] = [true, false].map((kind) => findings.filter(({ verdict }) => (verdict === "fail") === kind));
  const said = (it) => placed(it.frame, `${it.action}: ${it.reason}`, it.verdict === "fail" ? "fail" : "");
  const lost = lossLines(state.lanes?.losses.filter((loss) => loss.is_lost_input) ?? []);
  const notes = (state.verdicts?.notes ?? []).map((note) => line(note));
  return [...failed.map(said), ...lost, ...notes, ...others.map(said)].slice(0, MOST_SHOWN);
}

export function showRemarks() {
  watch(["plan", "chosen", "lanes", "verdicts"], () => {
    byId("remark-list").replaceChildren(...(state.chosen ? ofTake() : ofDraft()));
  });
  watch(["chosen", "takes", "verdicts"], () => {
    const [take, verdict] = [takeNamed(state.chosen), state.verdicts?.verdict];
    byId("editing-tools").hidden = Boolean(state.chosen);
    byId("watching-tools").hidden = !state.chosen;
    byId("take-prompt").textContent = take?.prompt ?? "";
    byId("take-verdict").className = verdict ?? "";
    const words = { pass: "It follows the keys", fail: "It strays from the keys", undecidable: "It cannot be judged" };
    byId("take-verdict").textContent = words[verdict] ?? (take?.status === "completed" ? "Judging…" : "");
  });
}
