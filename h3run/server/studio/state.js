// All that the page shows, and who is told when it changes.

export const state = {
  studio: null, // what the server says of itself
  draft: null,
  picture: null, // the first frame's file
  cropped: null, // that, as the model will see it
  plan: null, // the draft's lanes
  takes: [],
  hasOlder: false,
  chosen: null, // a take's id, or null for the draft
  sideBySide: true,
  lanes: null, // of the chosen take, or of the draft's parent
  verdicts: null,
  frame: 0,
  isRecording: false,
  errors: {},
};

const watchers = [];

export function watch(names, watcher) {
  watchers.push({ names, watcher });
  watcher();
}

export function set(changes) {
  const changed = Object.keys(changes).filter((name) => state[name] !== changes[name]);
  Object.assign(state, changes);
  for (const { names, watcher } of watchers) {
    if (names.some((name) => changed.includes(name))) watcher();
  }
}

export const takeNamed = (id) => state.takes.find((take) => take.id === id);
export const inSeconds = (frames) => `${(frames / state.studio.fps).toFixed(2)} s`;
