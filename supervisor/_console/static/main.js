// The frame round the screens: signing in, addresses, and the state of the connection.
//
// A screen is a function of { root, query, signal }. It fills `root`, and stops when `signal` aborts.

import { me, showAccount, signInScreen, tryToken } from "./account.js";
import { connection, get, poll } from "./api.js";
import { fill, h, visible } from "./dom.js";
import { fleetScreen } from "./fleet.js";
import { capital } from "./format.js";
import { inboxScreen, watchInbox } from "./inbox.js";
import { sessionScreen } from "./session.js";
import { sessionsScreen } from "./sessions.js";
import { empty, loading, retellTimes, trouble } from "./widgets.js";

const bar = document.getElementById("bar");
const main = document.getElementById("screen");
const offline = document.getElementById("offline");

let visit = new AbortController(); // It lasts while someone is signed in.
let screen = new AbortController();

async function start() {
  visit.abort();
  screen.abort();
  fill(main, loading());
  await takeTokenFromAddress();
  visit = new AbortController();
  const asking = new AbortController();
  const signal = AbortSignal.any([visit.signal, asking.signal]);
  poll({ signal, seconds: 1, onError: (error) => fill(main, trouble(error)) }, async () => {
    Object.assign(me, await get("api/me"));
    asking.abort();
    bar.hidden = false;
    showAccount();
    watchInbox(visit.signal, document.getElementById("waiting"));
    showScreen();
  });
}

/** The link that the server prints has the token after the #, which a browser sends to nobody. */
async function takeTokenFromAddress() {
  const offered = new URLSearchParams(location.hash.slice(1)).get("token");
  if (offered === null) return;
  history.replaceState(null, "", "#/");
  await tryToken(offered).catch(() => {}); // A stale link leaves a good token as it is.
}

function showScreen() {
  screen.abort();
  screen = new AbortController();
  const [, address, search] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  const { tab, title, show } = route(address);
  for (const link of bar.querySelectorAll("nav a")) {
    link.ariaCurrent = link.dataset.screen === tab ? "page" : null;
  }
  document.title = `${visible(title)} · creche`;
  const root = h("div");
  fill(main, root);
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
  show({ root, query: Object.fromEntries(new URLSearchParams(search)), signal: screen.signal });
}

function route(address) {
  if (address === "" || address === "/") return { tab: "fleet", title: "Fleet", show: fleetScreen };
  if (address === "/inbox") return { tab: "inbox", title: "Inbox", show: inboxScreen };
  if (address === "/sessions") return { tab: "sessions", title: "Sessions", show: sessionsScreen };
  const id = decoded(address.match(/^\/sessions\/(.+)$/s)?.[1]);
  if (id) return { tab: "sessions", title: id, show: (place) => sessionScreen(id, place) };
  const lost = empty("There is no such page", h("a", { href: "#/" }, "Go to the fleet"));
  return { title: "Not found", show: ({ root }) => fill(root, lost) };
}

function decoded(text) {
  try {
    return decodeURIComponent(text ?? "");
  } catch {
    return text; // Someone typed an id that has a % in it.
  }
}

connection.addEventListener("unauthorized", ({ detail: error }) => {
  if (visit.signal.aborted) return;
  visit.abort();
  screen.abort();
  bar.hidden = offline.hidden = true;
  document.title = "Sign in · creche";
  fill(main, signInScreen(error.problem, start));
  main.querySelector("input")?.focus();
});

connection.addEventListener("offline", ({ detail: error }) => {
  if (visit.signal.aborted || !offline.hidden) return;
  fill(offline, h("strong", "Disconnected. "), capital(error.message), " Trying again…");
  offline.hidden = false;
});

connection.addEventListener("online", () => (offline.hidden = true));

addEventListener("hashchange", () => {
  if (location.hash.startsWith("#token=")) start();
  else if (!bar.hidden) showScreen();
});

setInterval(retellTimes, 1000);
start();
