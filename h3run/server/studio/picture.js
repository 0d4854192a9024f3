// The first frame: its file, which a reload keeps, and its crop, which the server makes.

import { latestOnly, post } from "./api.js";
import { numbersOf } from "./draft.js";
import { attempt, fail, forgive } from "./errors.js";
import { set, state, watch } from "./state.js";

const settled = (asked) =>
  new Promise((resolve, reject) => {
    asked.onsuccess = () => resolve(asked.result);
    asked.onerror = () => reject(asked.error);
  });

async function shelf() {
  const opening = indexedDB.open("h3run");
  opening.onupgradeneeded = () => opening.result.createObjectStore("files");
  return (await settled(opening)).transaction("files", "readwrite").objectStore("files");
}

export const blobOf = (base64, type) => new Blob([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))], { type });

/** A file that is no image does not take the place of one that is. */
export const choosePicture = (file) =>
  attempt("picture", "input_reference", async () => {
    const picture = new Blob([await file.arrayBuffer()], { type: file.type });
    await post("studio/first-frame", picture);
    set({ picture });
    await settled((await shelf()).put(picture, "picture"));
  });

export async function keepPictureCropped() {
  const kept = await shelf().then(
    (files) => settled(files.get("picture")),
    () => null,
  );
  const own = async () => (state.studio.has_own_scene ? (await fetch("lights.png")).blob() : null);
  set({ picture: kept ?? (await own()) });

  const size = () => String(new URLSearchParams(numbersOf(state.draft, ["width", "height"])));
  const crop = latestOnly(
    () => post(`studio/first-frame?${size()}`, state.picture),
    ({ png, notes }) => {
      URL.revokeObjectURL(state.cropped?.address);
      forgive("crop");
      set({ cropped: { address: URL.createObjectURL(blobOf(png, "image/png")), notes } });
    },
    (error) => error.status && fail("crop", error, "size"),
  );
  let last = {};
  watch(["picture", "draft"], () => {
    if (state.picture && (state.picture !== last.picture || size() !== last.size)) crop();
    last = { picture: state.picture, size: size() };
  });
}
