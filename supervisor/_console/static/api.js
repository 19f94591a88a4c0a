// Speaking to the server. Addresses are relative, so the console works wherever it is mounted.
//
// Screens poll. A browser allows six connections to a host, so streams would hang a seventh tab, and a
// poll needs no care when the server restarts.

const TIMEOUT = 30_000;
const TOKEN_KEY = `creche.token ${location.pathname}`;

/** Its events are "online", "offline" and "unauthorized". The last two have the error as their detail. */
export const connection = new EventTarget();

export class ApiError extends Error {
  /** `status` is 0 if no answer came. `problem` is the server's JSON. */
  constructor(status, problem) {
    super(problem.message);
    this.status = status;
    this.problem = problem;
  }

  get isOutage() {
    return [0, 502, 503, 504].includes(this.status);
  }
}

export const token = {
  get: () => localStorage.getItem(TOKEN_KEY),
  set: (value) => localStorage.setItem(TOKEN_KEY, value),
  forget: () => localStorage.removeItem(TOKEN_KEY),
};

/** A tag for templates that escapes each value, as in path`api/sessions/${id}`. */
export function path(literals, ...values) {
  return String.raw(literals, ...values.map(encodeURIComponent));
}

/** The address with a query, less the values that are empty. */
export function withQuery(address, values) {
  const given = Object.entries(values).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `${address}?${new URLSearchParams(given)}` : address;
}

export async function get(address, query = {}) {
  return parse(await (await download(withQuery(address, query))).text());
}

export async function post(address, body) {
  return parse(await (await download(address, { body })).text());
}

/** The body of the reply, as a Blob. Throws ApiError. */
export async function download(address, { body, bearer = token.get() } = {}) {
  const headers = bearer ? { Authorization: `Bearer ${bearer}` } : {};
  const options = { headers, signal: AbortSignal.timeout(TIMEOUT) };
  if (body) {
    headers["Content-Type"] = "application/json";
    Object.assign(options, { method: "POST", body: JSON.stringify(body) });
  }
  let response, blob;
  try {
    response = await fetch(address, options);
    blob = await response.blob();
  } catch {
    throw reported(new ApiError(0, { message: "The server cannot be reached." }));
  }
  if (!response.ok) throw reported(new ApiError(response.status, await problemIn(blob, response.status)));
  connection.dispatchEvent(new Event("online"));
  return blob;
}

/** JSON.parse, but a whole number that is too long for JavaScript keeps its digits. It may be an account's. */
export function parse(text) {
  return JSON.parse(text, (_, value, context) => {
    const isTooLong = !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source);
    return isTooLong ? JSON.rawJSON(context.source) : value;
  });
}

/**
 * Call `work` now, and again `seconds` after each call ends, until `signal` aborts. A hidden tab rests.
 * An outage is waited out, and any other error goes to `onError`. Returns a function that cuts a pause short.
 */
export function poll({ signal, seconds, onError }, work) {
  let wake;
  const refresh = () => wake();
  document.addEventListener("visibilitychange", refresh, { signal });
  (async () => {
    while (!signal.aborted) {
      const woken = new Promise((resolve) => (wake = resolve));
      try {
        await work();
      } catch (error) {
        if (!(error instanceof ApiError)) reportError(error);
        if (!error.isOutage && error.status !== 401 && !signal.aborted) onError(error);
      }
      const timer = document.hidden ? null : setTimeout(wake, seconds * 1000);
      await woken;
      clearTimeout(timer);
    }
  })();
  return refresh;
}

async function problemIn(blob, status) {
  try {
    const problem = parse(await blob.text());
    if (typeof problem.message === "string") return problem;
  } catch {
    // It is from a proxy, or from the program that the console is mounted in.
  }
  return { message: `The server answered with the status ${status}.` };
}

function reported(error) {
  if (error.isOutage) connection.dispatchEvent(new CustomEvent("offline", { detail: error }));
  if (error.status === 401) connection.dispatchEvent(new CustomEvent("unauthorized", { detail: error }));
  return error;
}
