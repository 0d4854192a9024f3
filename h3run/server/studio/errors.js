// Each error is shown beside what it is about, until whatever raised it succeeds.

import { set, state, watch } from "./state.js";

const places = () => [...document.querySelectorAll("[data-for]")];
const isFor = (place, param) => place.dataset.for.split(" ").includes(param);

export function fail(source, error, otherwise) {
  const param = places().some((place) => isFor(place, error.param)) ? error.param : otherwise;
  const words = error.message.replace(/^(input_reference|timeline): /, "").replaceAll("`", "");
  set({ errors: { ...state.errors, [source]: { param, message: words[0].toUpperCase() + words.slice(1) } } });
}

export function forgive(source) {
  const { [source]: earlier, ...errors } = state.errors;
  if (earlier) set({ errors });
}

export async function attempt(source, otherwise, work) {
  forgive(source);
  try {
    await work();
  } catch (error) {
    fail(source, error, otherwise);
  }
}

export function showErrors() {
  watch(["errors"], () => {
    for (const place of places()) {
      const own = Object.values(state.errors).filter(({ param }) => isFor(place, param));
      const words = [...new Set(own.map(({ message }) => message))].join("\n");
      if (words === place.textContent) continue;
      place.textContent = words;
      if (words) place.scrollIntoView({ block: "nearest" });
    }
  });
}
