// The server. The token comes in the address's fragment, which no request carries.

import { byId } from "./dom.js";

export function takeTokenFrom(text) {
  const written = text.match(/token=([^&\s]+)/);
  if (written) sessionStorage.setItem("token", decodeURIComponent(written[1]));
  return Boolean(written);
}

export async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")?.replace(/[^ -~]/g, "")}` };
  const answer = await fetch(`v1/${path}`, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (answer.ok) return answer;
  if (answer.status === 401 && !byId("ask-token").open) byId("ask-token").showModal();
  const { error } = await answer.json().catch(() => ({ error: { message: answer.statusText } }));
  throw Object.assign(new Error(error.message), { param: error.param, status: answer.status });
}

export const get = async (path) => (await request(path)).json();
export const post = async (path, body) => (await request(path, { method: "POST", body })).json();
export const whyRefused = (error) => (error.status === 401 ? "no token" : error.message);
export const blobAt = async (path) => (await request(path)).blob();

/** An element cannot send the token, so its file is fetched first. The last `most` that were used are kept. */
export function keptAddresses(most) {
  const addresses = new Map();
  return (path) => {
    const address = addresses.get(path) ?? blobAt(path).then(URL.createObjectURL);
    addresses.delete(path);
    addresses.set(path, address);
    address.catch(() => addresses.delete(path));
    for (const [old, promise] of [...addresses].slice(0, -most)) {
      addresses.delete(old);
      promise.then(URL.revokeObjectURL, () => {});
    }
    return address;
  };
}

/** Of several calls, only the last one's result or error arrives. */
export function latestOnly(work, onResult, onError = () => {}) {
  let calls = 0;
  return async () => {
    const call = ++calls;
    try {
      const result = await work();
      if (call === calls) onResult(result);
    } catch (error) {
      if (call === calls) onError(error);
    }
  };
}
