// The parts that several screens use.

import { path, withQuery } from "./api.js";
import { fill, h } from "./dom.js";
import * as format from "./format.js";

const LONG_TEXT = 1500;
const MANY_LINES = 18;

export const STATUSES = [
  "running",
  "waiting",
  "queued",
  "completed",
  "failed",
  "limited",
  "cancelled",
  "suspended",
  "idle",
];

export const sessionsAddress = (filters) => withQuery("#/sessions", filters);
export const sessionLink = (id, text = id) => h("a.id", { href: path`#/sessions/${id}` }, text);
export const badge = (status) => h("span.badge", { "data-status": status }, status);
export const loading = () => h("p.loading", { role: "status" }, "Loading…");
export const empty = (title, ...advice) => h("div.empty", h("h2", title), h("p", ...advice));
export const trouble = (error) => empty("That did not work", format.capital(error.message));
export const folded = (title, text) => h("details", h("summary", title), prose(text));
export const panel = (title, ...children) => h("section.panel", h("h2", title), children);

export function button(selector, label, onclick) {
  return h(`button${selector}`, { type: "button", onclick }, label);
}

/** Such as "3 min ago". `retellTimes` keeps it true. */
export function since(time) {
  if (time === null) return "–";
  return h("time", { "data-at": time, title: format.clock(time) }, format.relative(time));
}

export function retellTimes() {
  for (const element of document.querySelectorAll("time[data-at]")) {
    const text = format.relative(Number(element.dataset.at));
    if (element.textContent !== text) fill(element, text);
  }
}

/** A block of text. A long one shows its start, and says how much there is. */
export function prose(text, selector = "div.prose") {
  const start = text.slice(0, LONG_TEXT).split("\n").slice(0, MANY_LINES).join("\n");
  if (start === text) return h(selector, text);
  const label = `Show all ${format.number(text.length)} characters`;
  const more = button(".link", label, () => fill(block, text));
  const block = h(selector, start, "…\n", more);
  return block;
}

/** Names and values, side by side. A row whose value is null is left out. */
export function facts(rows, selector = "dl.facts") {
  const given = rows.filter(([, value]) => value !== null);
  return h(
    selector,
    given.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}

/** A JSON object, such as a call's arguments. */
export function fields(object) {
  const rows = Object.entries(object).map(([name, value]) => [name, prose(textOf(value), "div.value")]);
  return rows.length ? facts(rows, "dl.fields") : null;
}

export function textOf(value) {
  return typeof value === "string" && value ? value : JSON.stringify(value, null, 2);
}

export function toast(text, { isError = false } = {}) {
  const element = h(isError ? "p.toast.bad" : "p.toast", text);
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), isError ? 10_000 : 4000);
}

/** Resolves to null if it is dismissed, and otherwise to what was typed in the field called `label`. */
export function dialog({ title, body, label, value = "", required = false, confirm, style = ".primary" }) {
  const input = h("input", { value, required, maxlength: 500, autofocus: true });
  const form = h(
    "form",
    { onsubmit: submit },
    h("h2", title),
    body,
    label ? h("label.field", h("span", label), input) : null,
    h(
      "div.actions",
      button("", "Go back", () => element.close()),
      h(`button${style}`, confirm),
    ),
  );
  const element = h("dialog", { "aria-label": title }, form);

  function submit(event) {
    event.preventDefault();
    element.close("confirmed");
  }

  document.body.append(element);
  element.showModal();
  return new Promise((resolve) => {
    element.addEventListener("close", () => {
      element.remove();
      resolve(element.returnValue ? input.value.trim() : null);
    });
  });
}

/** Ctrl-Enter in a text area submits its form. */
export function submitOnControlEnter(event) {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form.requestSubmit();
}
