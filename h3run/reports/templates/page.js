const FPS = 24;
const slotsByArm = JSON.parse(document.getElementById("slots").textContent);
const [play, scrub, clock, seed] = ["play", "scrub", "clock", "seed"].map((id) => document.getElementById(id));
const frames = Number(scrub.max) + 1;
const visible = (selector) => [...document.querySelectorAll(`.runs:not([hidden]) ${selector}`)];
const playable = () => visible("video:not([hidden])");
let playing = false;
let nextFollow;

function show(frame) {
  scrub.value = frame;
  clock.textContent = `frame ${frame} · ${(frame / FPS).toFixed(2)} s`;
  for (const card of visible("article:has(video)")) {
    const slot = slotsByArm[card.dataset.arm].find(({ start, end }) => start <= frame && frame < end);
    card.querySelector(".clause").textContent = slot?.clause ?? "(no clause is known)";
    for (const key of card.querySelectorAll("kbd")) {
      const name = key.dataset.key;
      key.className = slot?.told.includes(name) ? "told" : slot?.asked.includes(name) ? "lost" : "";
    }
    for (const cursor of card.querySelectorAll(".cursor"))
      cursor.setAttribute("transform", `translate(${frame + 0.5})`);
  }
}

function seek(frame) {
  for (const video of playable()) video.currentTime = (frame + 0.5) / FPS;
  show(frame);
}

// The longest video is the clock. The others are pulled back to it when they drift by more than two frames.
function follow() {
  nextFollow = requestAnimationFrame(follow);
  const loaded = playable().filter((video) => video.duration);
  const [lead, ...others] = loaded.sort((one, other) => other.duration - one.duration);
  if (!lead) return;
  if (lead.ended) {
    seek(Number(scrub.defaultValue));
    for (const video of loaded) video.play().catch(() => {});
  }
  for (const video of others) {
    const apart = Math.abs(video.currentTime - lead.currentTime);
    if (apart > 2 / FPS && !video.seeking && !video.ended) video.currentTime = lead.currentTime;
  }
  show(Math.min(frames - 1, Math.floor(lead.currentTime * FPS)));
}

function setPlaying(on) {
  playing = on;
  cancelAnimationFrame(nextFollow);
  play.textContent = on ? "Pause" : "Play";
  for (const video of document.querySelectorAll("video")) video.pause();
  seek(Number(scrub.value));
  if (!on) return;
  for (const video of playable()) video.play().catch(() => {});
  follow();
}

function showChosen() {
  for (const section of document.querySelectorAll(".runs")) section.hidden = section.dataset.seed !== seed?.value;
  setPlaying(false);
}

// A browser that knows a file's sound but not its pictures reports no error: it gives a video with no width.
function replaceIfUnplayable(video) {
  if (video.hidden || !(video.error || (video.readyState && !video.videoWidth))) return;
  video.hidden = true;
  video.pause();
  const notice = Object.assign(document.createElement("p"), { className: "notice unplayable" });
  const file = video.getAttribute("src");
  if (file.startsWith("data:")) {
    notice.append("This browser cannot decode this video. Open its file in a video player.");
  } else {
    const link = Object.assign(document.createElement("a"), { href: file, textContent: file });
    notice.append(link, " is missing, or this browser cannot decode it.");
  }
  video.after(notice);
}

play.onclick = () => setPlaying(!playing);
scrub.oninput = () => setPlaying(false);
for (const video of document.querySelectorAll("video")) {
  video.onpointerenter = () => (video.muted = false);
  video.onpointerleave = () => (video.muted = true);
  video.onerror = video.onloadedmetadata = () => replaceIfUnplayable(video);
  replaceIfUnplayable(video);
}
seed?.addEventListener("change", showChosen);
// After Back, the browser restores the selector and the slider once this script has run, with no change event.
window.addEventListener("pageshow", showChosen);
showChosen();
