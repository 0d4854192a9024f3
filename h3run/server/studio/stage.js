// The large picture: where the draft starts, or the chosen take with the other seeds of it.

import { keptAddresses, request } from "./api.js";
import { byId, element } from "./dom.js";
import { attempt } from "./errors.js";
import { showMaking } from "./making.js";
import { fallIn, setPlaying } from "./player.js";
import { inSeconds, set, state, takeNamed, watch } from "./state.js";
import { isWaiting, refreshTakes } from "./takes.js";

const SIDE_BY_SIDE = 4;
const videoAt = keptAddresses(3 * SIDE_BY_SIDE);
let tiles = new Map(); // by what they show, so that a video is not loaded again at each change
let lastShown = null;

export const deleteTake = (id) =>
  attempt("stage", "stage", async () => {
    await request(`videos/${id}`, { method: "DELETE" });
    await refreshTakes();
  });

/** Those that differ from the chosen take only in their seed, and were made around it. */
export function otherSeeds() {
  const family = state.takes.filter((take) => take.family === takeNamed(state.chosen)?.family);
  const index = family.findIndex((take) => take.id === state.chosen);
  const first = index - (index % SIDE_BY_SIDE);
  return family.slice(first, first + SIDE_BY_SIDE).reverse();
}

const caption = (words) => element("span", { className: "caption" }, words);

function videoOf(id, onReady) {
  const video = element("video", { muted: true, playsInline: true, onloadedmetadata: () => onReady(video) });
  attempt("stage", "stage", async () => {
    video.src = await videoAt(`videos/${id}/content`);
  });
  return video;
}

function takeTile(take) {
  const tile = element("div", { className: "tile", dataset: { id: take.id } });
  tile.onclick = ({ target }) => target.matches("button") || set({ chosen: take.id });
  let update = () => {};
  if (take.status === "completed") tile.append(videoOf(take.id, fallIn));
  else if (isWaiting(take)) update = showMaking(tile, take, () => deleteTake(take.id));
  else tile.append(element("p", { className: "error" }, `This take failed: ${take.error.message}`));
  tile.append(caption(`seed ${take.seed}`));
  return { tile, update };
}

function draftTile() {
  const { parent } = state.draft;
  const tile = element("div", { className: "tile" });
  if (parent) {
    const toTheCut = (video) => Object.assign(video, { currentTime: (parent.frames - 0.5) / state.studio.fps });
    tile.append(videoOf(parent.id, toTheCut), caption(`The take goes on from here, at ${inSeconds(parent.frames)}`));
  } else if (state.cropped) {
    tile.append(
      element("img", { src: state.cropped.address, alt: "" }),
      caption("The first frame, as the model will see it"),
    );
  } else tile.append("Drop an image here to begin");
  return { tile, update: () => {} };
}

function draw() {
  const chosen = takeNamed(state.chosen);
  const takes = chosen && state.sideBySide ? otherSeeds() : [chosen];
  const nameOf = (take) =>
    take ? `${take.id} ${isWaiting(take) || take.status}` : JSON.stringify(state.draft.parent ?? state.cropped);
  const earlier = tiles;
  tiles = new Map(
    takes.map((take) => [nameOf(take), earlier.get(nameOf(take)) ?? (take ? takeTile(take) : draftTile())]),
  );
  for (const [name, { tile }] of earlier) if (!tiles.has(name)) tile.remove();
  takes.forEach((take, index) => {
    const { tile, update } = tiles.get(nameOf(take));
    if (byId("stage").children[index] !== tile) byId("stage").insertBefore(tile, byId("stage").children[index]);
    tile.classList.toggle("chosen", Boolean(take) && take === chosen);
    update(take);
  });

  if (lastShown !== nameOf(chosen)) {
    const isStillOnStage = earlier.has(nameOf(chosen));
    lastShown = nameOf(chosen);
    if (!isStillOnStage) startFrom(chosen);
    if (chosen) document.querySelectorAll("#stage .tile > video").forEach(fallIn);
  }
}

/** A take plays from a second before its cut. */
function startFrom(take) {
  set({ frame: take ? Math.max(take.kept_frames - state.studio.fps, 0) : (state.draft.parent?.frames ?? 0) });
  setPlaying(take?.status === "completed");
}

export function showStage() {
  watch(["chosen", "takes", "sideBySide", "draft", "cropped"], draw);
}
