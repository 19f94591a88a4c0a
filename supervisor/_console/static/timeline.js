// A session's record as a timeline. Entries only ever come at its end, so each is drawn once.

import { attachment } from "./attachments.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { fields, prose, sessionLink, textOf } from "./widgets.js";

const ROLES = { user: "User", system: "System", assistant: "Agent", tool: "Result" };
const UNREMARKABLE = ["read", "placed", "unstarted", "isolated", "resolved"];

export class Timeline {
  #sessionId;
  #token = null; // A subagent's id is this and the position of the call that started it.
  #toolNames = new Map(); // By the id of a call in the last reply.
  #startTimes = new Map(); // By a call's position.
  #lastTime = null;

  constructor(sessionId) {
    this.#sessionId = sessionId;
  }

  /** The list items for the next entry. */
  itemsFor(entry) {
    const items = [this.#draw(entry)].flat().filter(Boolean);
    if (entry.number !== null) this.#lastTime = entry.at;
    return items;
  }

  #draw(entry) {
    const { details, messages } = entry;
    const by = entry.by ? ` by ${entry.by}` : "";
    const note = (status, ...text) => item(entry, "note", status, h("p", ...text));
    switch (entry.kind) {
      case "opened":
        this.#token = details.token;
        return [
          details.forked_from && note("idle", "Forked from ", sessionLink(details.forked_from)),
          ...messages.map((message) => this.#message(entry, message)),
        ];
      case "began":
        return messages.length
          ? messages.map((each) => this.#message(entry, each))
          : note("idle", "A run began");
      case "mailed": {
        const from = details.sender && h("span", "from ", sessionLink(details.sender));
        return this.#message(entry, messages[0], "Mail", [from, entry.number === null && "not yet read"]);
      }
      case "said":
        return this.#message(entry, messages[0], "Supervisor");
      case "replied": {
        const spent = [
          format.plural(format.tokens(entry.usage), "token"),
          entry.cost !== null && format.money(entry.cost),
        ];
        return this.#message(entry, messages[0], "Agent", [
          entry.model,
          took(this.#lastTime, entry),
          ...spent,
        ]);
      }
      case "started":
        this.#startTimes.set(details.position, entry.at);
        return (
          details.delegated &&
          note("running", sessionLink(`${this.#token}:${details.position}`, "A subagent"), " was started")
        );
      case "answered": {
        const cost = entry.cost ? format.money(entry.cost) : null;
        return this.#message(entry, messages[0], null, [
          took(this.#startTimes.get(details.position), entry),
          cost,
        ]);
      }
      case "asked":
        return note("waiting", "Asked for approval of ", h("code", entry.call.name), after(details.reason));
      case "decided":
        return decision(entry, note, by);
      case "awaited":
        return note("waiting", waitText(details));
      case "signalled":
        return note(
          "completed",
          h("code", details.name),
          ` was answered${by}`,
          after(format.cut(textOf(details.value), 300)),
        );
      case "reviewed":
        return (
          details.verdict.word !== "allow" &&
          note(
            "waiting",
            `The review of the ${details.subject} said “${details.verdict.word}”`,
            after(details.verdict.reason ?? details.text),
          )
        );
      case "compacted":
        return item(entry, "note", "idle", folded("Earlier turns were summarised", details.summary));
      case "handed_off":
        return note("running", "Handed off to ", h("code", details.agent));
      case "resumed":
        return details.after_death && note("suspended", "Resumed after its runner died");
      case "cancel":
        return note("cancelled", `Cancelling was asked for${by}`);
      case "ended":
        return ending(details, note);
      default:
        return !UNREMARKABLE.includes(entry.kind) && note("idle", format.capital(entry.kind));
    }
  }

  #message(entry, message, label = null, remarks = []) {
    for (const call of message.tool_calls) this.#toolNames.set(call.id, call.name);
    const tool = message.role === "tool" && this.#toolNames.get(message.tool_call_id);
    const title = label ?? (message.is_error ? "Error" : ROLES[message.role]);
    const header = h(
      "header",
      h("strong", title),
      tool ? h("code", tool) : null,
      h(
        "span.remarks",
        remarks.filter(Boolean).map((remark) => h("span", remark)),
      ),
    );
    const status = message.is_error ? "failed" : { assistant: "running", user: "user" }[message.role];
    return item(
      entry,
      message.role,
      status ?? "idle",
      header,
      bodyOf(message, this.#sessionId, entry.number),
    );
  }
}

/** What a message holds: thinking, text, files and calls. */
export function bodyOf(message, sessionId, number = null) {
  const style = message.role === "tool" ? "div.prose.output" : "div.prose";
  return [
    message.thinking ? folded("Thinking", message.thinking) : null,
    message.content ? prose(message.content, style) : null,
    message.attachments.map((file) => attachment(file, sessionId, number)),
    message.tool_calls.map((call) => {
      const given = call.unparsed === null ? fields(call.arguments) : prose(call.unparsed, "div.value");
      return h("div.call", h("code", call.name), given);
    }),
  ];
}

export function waitText({ wait, name, prompt, deadline }) {
  const until = deadline ? `, until ${format.clock(deadline)}` : "";
  if (prompt) return `Asked: ${prompt}`;
  return wait === "signal" ? `Waits for the signal “${name}”${until}` : `Waits for a ${wait}${until}`;
}

function item(entry, kind, status, ...children) {
  const time = h("time", entry.at === null ? null : format.clock(entry.at));
  return h("li", { "data-kind": kind, "data-status": status }, time, h("div.what", children));
}

function decision({ details }, note, by) {
  if (details.expired) return note("cancelled", "The approval expired");
  if (!details.allowed)
    return note("failed", `Denied${details.by_person ? by : " by a hook"}`, after(details.reason));
  if (!details.by_person) return null;
  const approved = note("completed", `Approved${by}`, details.arguments ? ", with these arguments" : null);
  if (details.arguments) approved.lastChild.append(h("div.call", fields(details.arguments)));
  return approved;
}

function ending({ status, reason, error }, note) {
  if (status === "waiting") return null;
  if (reason === "suspended") return note("suspended", "Suspended");
  const why = reason && reason !== status ? ` (${reason})` : "";
  return note(status, h("strong", format.capital(status)), why, after(error));
}

const folded = (title, text) => h("details", h("summary", title), prose(text));
const after = (text) => (text ? `: ${text}` : null);
const took = (start, entry) => start && entry.at && format.duration(entry.at - start);
