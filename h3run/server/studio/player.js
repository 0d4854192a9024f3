// Plays the videos on the stage in step. The chosen one is the clock, and the one that is heard.

import { byId } from "./dom.js";
import { inSeconds, set, state, takeNamed, watch } from "./state.js";

const MOST_FRAMES_APART = 2;
let isPlaying = false;

const videos = () => [...document.querySelectorAll("#stage .tile > video")];
const clock = () => document.querySelector("#stage .chosen > video");
export const lastFrame = () => (takeNamed(state.chosen)?.frames ?? 1) - 1;

export function seek(wanted) {
  const frame = Math.min(Math.max(wanted, 0), lastFrame());
  setPlaying(false);
  set({ frame });
  for (const video of videos()) video.currentTime = (frame + 0.5) / state.studio.fps;
}

/** For a video that has just come onto the stage, or become the chosen one. */
export function fallIn(video) {
  video.muted = video !== clock();
  video.currentTime = (state.frame + 0.5) / state.studio.fps;
  if (isPlaying) play(video);
}

/** A browser may allow sound only after a click. */
function play(video) {
  video.play().catch((error) => {
    if (error.name !== "NotAllowedError" || video.muted) return;
    video.muted = true;
    play(video);
  });
}

export function setPlaying(on) {
  isPlaying = on;
  byId("play").textContent = on ? "Pause" : "Play";
  for (const video of videos()) on ? play(video) : video.pause();
}

export function togglePlaying() {
  if (isPlaying) {
    seek(state.frame); // so that the frame that shows is the one at which a take would be cut
    return;
  }
  if (state.frame >= lastFrame()) seek(0);
  setPlaying(true);
}

function follow() {
  const [lead, { fps }] = [clock(), state.studio];
  if (isPlaying && lead?.readyState && !lead.seeking) {
    for (const video of videos()) {
      const isApart = Math.abs(video.currentTime - lead.currentTime) > MOST_FRAMES_APART / fps;
      if (isApart && !video.seeking) video.currentTime = lead.currentTime;
    }
    set({ frame: Math.min(Math.floor(lead.currentTime * fps), lastFrame()) });
    if (lead.ended) seek(lastFrame());
  }
  requestAnimationFrame(follow);
}

export function allowPlaying() {
  byId("play").onclick = togglePlaying;
  byId("scrub").oninput = ({ target }) => seek(Number(target.value));
  watch(["frame", "chosen"], () => {
    Object.assign(byId("scrub"), { max: lastFrame(), value: state.frame });
    byId("clock").textContent = `${inSeconds(state.frame)} · frame ${Math.round(state.frame)}`;
  });
  follow();
}
