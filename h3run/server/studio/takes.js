// The takes, as a tree: each lies under the one that it was cut from.

import { get, keptAddresses, latestOnly, post, whyRefused } from "./api.js";
import { byId, element } from "./dom.js";
import { inSeconds, set, state, takeNamed, watch } from "./state.js";

const PAGE = 100;
const BUSY_MS = 250;
const IDLE_MS = 2000;

const thumbnailAt = keptAddresses(2000);
const buttons = new Map();
let pages = 1;
let shape = "";
let timer = null;

export const isWaiting = (take) => take.status === "queued" || take.status === "in_progress";

export function statusOf(take) {
  if (take.status === "failed") return "failed";
  if (take.status === "queued" && take.stage) return take.stage;
  if (take.status === "queued") return take.jobs_ahead ? `queued, ${take.jobs_ahead} ahead` : "queued, next";
  const left = Math.ceil(take.seconds_left);
  const time = left >= 90 ? `${Math.round(left / 60)} min` : `${left} s`;
  return left ? `${take.progress}%, ${time} left` : `${take.progress}%`;
}

async function listed() {
  const [takes, studio] = [[], await post("studio")];
  let page = { has_more: true };
  for (let count = 0; count < pages && page.has_more; count++) {
    page = await get(`videos?limit=${PAGE}${page.last_id ? `&after=${page.last_id}` : ""}`);
    takes.push(...page.data);
  }
  return { takes, hasOlder: page.has_more, studio };
}

function showConnection(words, isReady) {
  byId("connection").textContent = words;
  byId("connection").className = isReady ? "" : "waiting";
}

function askAgain() {
  clearTimeout(timer);
  timer = setTimeout(refreshTakes, state.takes.some(isWaiting) && !document.hidden ? BUSY_MS : IDLE_MS);
}

export const refreshTakes = latestOnly(
  () => {
    clearTimeout(timer);
    return listed();
  },
  ({ takes, hasOlder, studio }) => {
    if (studio.is_disk_full) showConnection("The server's disk is full. Jobs wait until there is room", false);
    else if (studio.loading) showConnection(`${studio.model} is loading: ${studio.loading}`, false);
    else showConnection(studio.model, true);
    set({ takes, hasOlder });
    if (state.chosen && !takeNamed(state.chosen)) set({ chosen: null });
    askAgain();
  },
  (error) => {
    showConnection(error.status ? whyRefused(error) : "The server cannot be reached. Trying again…", false);
    askAgain();
  },
);

function buttonFor(take) {
  if (!buttons.has(take.id)) {
    const words = element("span", {}, element("b", {}, take.prompt), element("small"));
    const onclick = () => set({ chosen: take.id });
    const properties = { type: "button", className: "take", title: take.prompt, dataset: { id: take.id }, onclick };
    buttons.set(take.id, element("button", properties, element("span", { className: "thumbnail" }), words));
  }
  return buttons.get(take.id);
}

function update(take) {
  const button = buttonFor(take);
  const [thumbnail, detail] = [button.firstChild, button.querySelector("small")];
  const length = take.kept_frames ? `cut at ${inSeconds(take.kept_frames)}` : inSeconds(take.frames);
  button.ariaCurrent = take.id === state.chosen;
  detail.textContent = `seed ${take.seed} · ${take.status === "completed" ? length : statusOf(take)}`;
  detail.className = take.error ? "fail" : "";
  if (take.status !== "completed" || thumbnail.dataset.asked) return;
  thumbnail.dataset.asked = true;
  thumbnailAt(`videos/${take.id}/content?variant=thumbnail`).then(
    (address) => thumbnail.style.setProperty("background-image", `url(${address})`),
    () => {},
  );
}

/** The newest shot is first, and a shot's takes are in the order in which they were made. */
function branches() {
  const children = Map.groupBy(state.takes, (take) => takeNamed(take.remixed_from_video_id)?.id);
  const item = (take) => {
    const later = children.get(take.id)?.toReversed().map(item);
    return element("li", {}, buttonFor(take), ...(later ? [element("ul", {}, ...later)] : []));
  };
  return (children.get(undefined) ?? []).map(item);
}

export async function showTakes() {
  await refreshTakes();
  const remembered = sessionStorage.getItem("chosen");
  if (takeNamed(remembered)) set({ chosen: remembered });
  byId("show-draft").onclick = byId("back").onclick = () => set({ chosen: null });
  byId("older").onclick = () => {
    pages += 1;
    refreshTakes();
  };
  watch(["takes", "chosen"], () => {
    const [now, focused] = [String(state.takes.map((take) => take.id)), document.activeElement];
    if (now !== shape) {
      byId("takes").replaceChildren(...branches());
      focused.focus({ preventScroll: true });
    }
    shape = now;
    state.takes.forEach(update);
    byId("show-draft").ariaCurrent = !state.chosen;
    byId("older").hidden = !state.hasOlder;
  });
  watch(["chosen"], () => {
    sessionStorage.setItem("chosen", state.chosen);
    buttons.get(state.chosen)?.scrollIntoView({ block: "nearest" });
  });
}
