// Asks the server what the model will be told: of the draft, and of the take that is shown.

import { get, latestOnly, post } from "./api.js";
import { timelineOf } from "./draft.js";
import { fail, forgive } from "./errors.js";
import { set, state, takeNamed, watch } from "./state.js";

const RETRY_MS = 1000;

export function keepDraftPlanned() {
  let asked = null;
  let isAsking = false;
  const question = () => [
    `plan?lanes=true&kept_frames=${state.draft.parent?.frames ?? 0}`,
    JSON.stringify(timelineOf(state.draft)),
  ];

  // One question at a time, always the newest, so that a drag is never behind.
  async function ask() {
    if (isAsking || asked === String(question())) return;
    [isAsking, asked] = [true, String(question())];
    try {
      set({ plan: await post(...question()) });
      forgive("plan");
    } catch (error) {
      set({ plan: null });
      if (error.status === 400) fail("plan", error, "timeline");
      else asked = await new Promise((resolve) => setTimeout(resolve, RETRY_MS, null));
    }
    isAsking = false;
    ask();
  }
  watch(["draft"], ask);
}

/** Fetches `name` again whenever `idOf` gives another take. */
function keepFetched(name, part, idOf) {
  let id = null;
  const fetchIt = latestOnly(
    () => id && get(`videos/${id}/${part}`),
    (found) => set({ [name]: found }),
    (error) => {
      if (!error.status) id = null; // it is asked for again once the server is back
    },
  );
  watch(["chosen", "draft", "takes"], () => {
    if (id === idOf()) return;
    id = idOf();
    set({ [name]: null });
    fetchIt();
  });
}

export function keepTakeExplained() {
  keepFetched("lanes", "lanes", () => state.chosen ?? state.draft.parent?.id ?? null);
  keepFetched("verdicts", "evaluation", () => (takeNamed(state.chosen)?.status === "completed" ? state.chosen : null));
}
