// The form beside the stage, and sending it.

import { post } from "./api.js";
import { byId, element } from "./dom.js";
import { amend, edit, timelineOf } from "./draft.js";
import { attempt, forgive } from "./errors.js";
import { choosePicture } from "./picture.js";
import { inSeconds, set, state, takeNamed, watch } from "./state.js";
import { refreshTakes } from "./takes.js";

const FIELDS = ["prompt", "seed", "steps", "cfg_scale", "width", "height"];
let isSending = false;

const refusal = (message, param) => Object.assign(new Error(message), { param });

function send(draft, further) {
  const form = new FormData();
  // Inside the JSON, since a form would change the prompt's line ends.
  form.set("timeline", JSON.stringify({ ...timelineOf(draft), prompt: draft.prompt }));
  if (further) form.set("seed", BigInt(timelineOf(draft).seed ?? 0) + BigInt(further));
  if (!draft.parent) {
    form.set("input_reference", state.picture);
    return post("videos", form);
  }
  form.set("video[id]", draft.parent.id);
  form.set("at", draft.parent.frames / state.studio.fps);
  if (draft.parent.allowsOtherModel) form.set("allow_different_weights", true);
  return post("videos/extensions", form);
}

export async function generate(seeds) {
  if (isSending) return;
  isSending = true;
  await attempt("sending", "other", async () => {
    const { draft } = state;
    if (!draft.parent && !state.picture) throw refusal("Choose an image to start from.", "input_reference");
    if (!draft.prompt.trim()) throw refusal("Say in a few words what the scene is.", "prompt");
    const first = await send(draft, 0);
    try {
      for (let further = 1; further < seeds; further++) await send(draft, further);
    } finally {
      await refreshTakes();
      set({ chosen: first.id, sideBySide: seeds > 1 });
    }
  });
  isSending = false;
}

function showDraft() {
  const { draft, studio } = state;
  const usual = { ...studio.defaults, cfg_scale: 1, ...takeNamed(draft.parent?.id) };
  for (const name of FIELDS) {
    if (byId(name).value !== String(draft[name] ?? "")) byId(name).value = draft[name] ?? "";
  }
  for (const name of ["steps", "cfg_scale", "width", "height"]) byId(name).placeholder = usual[name];
  for (const part of [byId("width").parentElement, byId("height").parentElement, byId("from-picture")]) {
    part.hidden = Boolean(draft.parent);
  }
  byId("from-parent").hidden = !draft.parent;
  byId("shot-title").textContent = draft.parent ? "New take" : "New shot";
  if (draft.parent) {
    byId("parent-words").textContent = `It keeps the first ${inSeconds(draft.parent.frames)}, and goes on from there.`;
  }
  const other = draft.parent?.otherSettings ?? [];
  byId("other-model").parentElement.hidden = !other.length;
  byId("other-model").checked = Boolean(draft.parent?.allowsOtherModel);
  byId("other-model-words").textContent = `Go on, though this server has another ${other.join(" and ")}`;
  showCarried(draft);
}

function removable(words, changes) {
  const button = element("button", { type: "button", onclick: () => edit(changes) }, "Remove");
  return element("li", {}, element("span", {}, words), ...(changes ? [button] : []));
}

/** What an opened timeline or a take's parent brought, and the form has no field for. */
function showCarried({ cues, wording, pass_frames, parent }) {
  const items = (cues ?? []).map((cue) => {
    const says = [cue.prompt, cue.event && `Once: ${cue.event}`, cue.seed && `Seed ${cue.seed}`].filter(Boolean);
    const others = cues.filter((other) => other !== cue);
    // A take's cues count from its cut, but the ruler counts from the video's start.
    const time = inSeconds((parent?.frames ?? 0) + Math.round(cue.at * state.studio.fps));
    return removable(`At ${time}: ${says.join(" · ") || "a new pass"}`, { cues: others.length ? others : null });
  });
  if (wording) items.push(removable("Its own wording", !parent && { wording: null }));
  if (pass_frames) items.push(removable(`Passes of ${pass_frames} frames`, !parent && { pass_frames: null }));
  byId("cues").replaceChildren(...items);
}

function showCost() {
  const { plan } = state;
  const passes = plan?.passes === 1 ? "1 pass" : `${plan?.passes} passes`;
  byId("cost").textContent = plan ? `${passes} a seed, for ${inSeconds(plan.frames - plan.kept_frames)}` : "";
}

function showPicture() {
  const image = byId("picture");
  URL.revokeObjectURL(image.src);
  image.hidden = true;
  image.onload = () => image.removeAttribute("hidden");
  if (state.picture) image.src = URL.createObjectURL(state.picture);
}

export function showShot() {
  for (const name of FIELDS) {
    byId(name).oninput = () => {
      amend({ [name]: byId(name).value });
      set({ chosen: null }); // to show what is being changed
    };
  }
  byId("shot").onsubmit = (event) => {
    event.preventDefault();
    generate(1);
  };
  byId("generate-four").onclick = () => generate(4);
  byId("leave-parent").onclick = () => edit({ parent: null });
  byId("other-model").onchange = ({ target }) =>
    edit({ parent: { ...state.draft.parent, allowsOtherModel: target.checked } });
  byId("picture-file").onchange = ({ target }) => {
    if (target.files.length) choosePicture(target.files[0]);
    target.value = "";
  };
  watch(["draft", "takes"], showDraft);
  watch(["draft", "picture"], () => {
    forgive("sending");
    forgive("picture");
  });
  watch(["plan"], showCost);
  watch(["picture"], showPicture);
  watch(["cropped"], () => {
    byId("picture-notes").textContent = state.cropped?.notes.join(" ") ?? "";
  });
}
