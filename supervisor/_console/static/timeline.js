// A session's record as a timeline. Entries only ever come at its end, so each is drawn once.

import { attachment } from "./attachments.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { noteFor } from "./notes.js";
import { fields, folded, prose, sessionLink } from "./widgets.js";

const ROLES = { user: "User", system: "System", assistant: "Agent", tool: "Result" };
const SENDERS = { mailed: "Mail", said: "Supervisor" };
const COLOURS = { user: "user", assistant: "running", system: "idle", tool: "idle" };

export class Timeline {
  #sessionId;
  #token = null; // The session's own, with which its subagents' ids begin.
  #toolNames = new Map(); // By the id of a call.
  #startTimes = new Map(); // By a call's position.
  #lastTime = null;

  constructor(sessionId) {
    this.#sessionId = sessionId;
  }

  /** The list items for the next entry: any note about it, and then its messages. */
  itemsFor(entry) {
    const note = noteFor(entry, this.#token);
    const messages = entry.kind === "resolved" ? [] : entry.messages; // Its result comes again, as `answered`.
    const items = messages.map((message) => this.#messageItem(entry, message));
    if (note) items.unshift(item(entry, "note", note.status, h("div", note.text)));
    this.#remember(entry);
    return items;
  }

  #remember(entry) {
    if (entry.kind === "opened") this.#token = entry.details.token;
    if (entry.kind === "started") this.#startTimes.set(entry.details.position, entry.at);
    if (entry.number !== null) this.#lastTime = entry.at;
  }

  #messageItem(entry, message) {
    for (const call of message.tool_calls) this.#toolNames.set(call.id, call.name);
    const title = SENDERS[entry.kind] ?? (message.is_error ? "Error" : ROLES[message.role]);
    const tool = this.#toolNames.get(message.tool_call_id);
    const remarks = this.#remarksOn(entry).map((remark) => (remark ? h("span", remark) : null));
    const header = h("header", h("strong", title), tool && h("code", tool), h("span.remarks", remarks));
    const colour = message.is_error ? "failed" : COLOURS[message.role];
    return item(entry, message.role, colour, header, bodyOf(message, this.#sessionId, entry.number));
  }

  #remarksOn({ kind, number, at, model, usage, cost, details }) {
    const timeSince = (start) => start && at && format.duration(at - start);
    const money = cost && format.money(cost);
    switch (kind) {
      case "replied":
        return [model, timeSince(this.#lastTime), format.plural(format.tokens(usage), "token"), money];
      case "answered":
        return [timeSince(this.#startTimes.get(details.position)), money];
      case "mailed":
        return [details.sender && ["from ", sessionLink(details.sender)], number === null && "not yet read"];
      default:
        return [];
    }
  }
}

/** What a message holds: thinking, text, files and calls. `number` is that of its entry, if it is known. */
export function bodyOf(message, sessionId, number = null) {
  const style = message.role === "tool" ? "div.prose.output" : "div.prose";
  return [
    message.thinking ? folded("Thinking", message.thinking) : null,
    message.content ? prose(message.content, style) : null,
    message.attachments.map((file) => attachment(file, sessionId, number)),
    message.tool_calls.map(callBox),
  ];
}

function callBox(call) {
  const given = call.unparsed === null ? fields(call.arguments) : prose(call.unparsed, "div.value");
  return h("div.call", h("code", call.name), given);
}

function item(entry, kind, status, ...children) {
  const time = h("time", entry.at === null ? null : format.clock(entry.at));
  return h("li", { "data-kind": kind, "data-status": status }, time, h("div.what", children));
}
