// Who is at the console: their token, and the name that is recorded with their answers.

import { download, token } from "./api.js";
import { fill, h } from "./dom.js";
import { button, dialog, empty } from "./widgets.js";

const NAME_KEY = "creche.name";

/** As the server knows them. It has a name only behind a host program's sign-in. */
export const me = { name: null, read_only: true };

/** The name to sign with, which is asked for the first time. Null if they will not give one. */
export async function signature() {
  return me.name ?? localStorage.getItem(NAME_KEY) ?? (await askName());
}

/** Keep a token if the server takes it. Throws ApiError. */
export async function tryToken(offered) {
  const bearer = offered.trim().replace(/[^!-~]/g, "?"); // No token has these, and no header may.
  await download("api/me", { bearer });
  token.set(bearer);
}

export function showAccount() {
  const name = localStorage.getItem(NAME_KEY);
  const canRename = me.name === null && !me.read_only;
  fill(
    document.getElementById("account"),
    me.read_only && h("span.badge", "read-only"),
    me.name !== null && h("span.name", me.name),
    canRename && button(".quiet.name", name ?? "Set your name", askName),
    token.get() !== null && button(".quiet", "Sign out", signOut),
  );
}

/** The screen for someone whom the server has refused with `problem`. */
export function signInScreen(problem, onSignedIn) {
  if (problem.error !== "token_needed") {
    return empty("You are signed out", "Sign in to this site, and then reload the page.");
  }
  const input = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const complaint = h("p.complaint", { role: "alert" });

  async function submit(event) {
    event.preventDefault();
    try {
      await tryToken(input.value);
      onSignedIn();
    } catch (error) {
      fill(complaint, error.status === 401 ? "That is not this server’s token." : error.message);
    }
  }

  return h(
    "form.panel.sign-in",
    { onsubmit: submit },
    h("img", { src: "static/icon.svg", alt: "", width: 44, height: 44 }),
    h("h1", "Sign in to creche"),
    h("p.muted", "Use the token that the server printed as it started, or the one that you were given."),
    h("label.field", h("span", "Token"), input),
    complaint,
    h("button.primary", "Sign in"),
  );
}

async function askName() {
  const name = await dialog({
    title: "Who is answering?",
    body: h("p.muted", "Your name is recorded with what you approve, deny, answer and cancel."),
    label: "Your name",
    value: localStorage.getItem(NAME_KEY) ?? "",
    required: true,
    confirm: "Save",
  });
  if (!name) return null;
  localStorage.setItem(NAME_KEY, name);
  showAccount();
  return name;
}

function signOut() {
  token.forget();
  localStorage.removeItem(NAME_KEY);
  location.reload();
}
