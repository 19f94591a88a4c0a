// The inbox: approvals and questions, oldest first, each beside its conversation.

import { me, signature } from "./account.js";
import { get, path, poll } from "./api.js";
import { ApprovalCard, QuestionCard } from "./cards.js";
import { fill, h, refill, whenSeen } from "./dom.js";
import * as format from "./format.js";
import { bodyOf } from "./timeline.js";
import { button, dialog, empty, fields, loading, sessionLink, toast, trouble } from "./widgets.js";

const SPEAKERS = { user: "User", assistant: "Agent", tool: "Result" };
const MOST_SETTLED = 200;

// One poll serves both the count in the bar and the screen, while that is open.
let screen = null;
let refresh = () => {};

export function watchInbox(signal, counter) {
  refresh = poll({ signal, seconds: 2, onError: (error) => screen?.showError(error) }, async () => {
    const inbox = await get("api/inbox");
    const count = inbox.approvals.length + inbox.questions.length;
    counter.hidden = count === 0;
    refill(counter, `${count}${inbox.more ? "+" : ""}`);
    await screen?.show(inbox);
  });
}

export function inboxScreen({ root, signal }) {
  screen = new Inbox(root);
  signal.addEventListener("abort", () => (screen = null));
  document.addEventListener("keydown", (event) => screen.moveFocus(event), { signal });
  refresh();
}

class Inbox {
  #cards = new Map(); // By key, in the order that they are shown.
  #cleared = new Set(); // The keys of answered cards, which a poll that was under way may still list.
  #boxes = new Map(); // The tick box of each approval that still waits, by its card.
  #list = h("div.cards");
  #status = h("div", loading());
  #all = h("input", { type: "checkbox", onchange: () => this.#selectAll() });
  #approve = button(".primary", "Approve", () => this.#answerMany(true));
  #deny = button("", "Deny…", () => this.#answerMany(false));
  #clear = button(".quiet.clear", "Clear answered", () => this.#clearSettled());
  #toolbar = h("div.toolbar", h("label.tick", this.#all, "Select all"), this.#approve, this.#deny);

  constructor(root) {
    fill(root, h("header.heading", h("h1", "Inbox"), this.#clear), this.#toolbar, this.#list, this.#status);
    this.#list.addEventListener("change", () => this.#updateToolbar());
    this.#list.addEventListener("settled", () => {
      this.#updateToolbar();
      refresh();
    });
    this.#updateToolbar();
  }

  async show({ approvals, questions, more }) {
    const waiting = [
      ...approvals.map((request) => ({ request, Kind: ApprovalCard })),
      ...questions.map((request) => ({ request, Kind: QuestionCard })),
    ].sort((one, other) => one.request.since - other.request.since);
    const keys = new Set();
    for (const { request, Kind } of waiting) {
      const key = Kind.keyOf(request);
      keys.add(key);
      if (!this.#cards.has(key) && !this.#cleared.has(key)) this.#add(key, new Kind(request));
    }
    if (this.#cards.size > waiting.length + MOST_SETTLED) this.#clearSettled();
    const note = more && h("p.muted.more", "These are the oldest. Others follow as they are answered.");
    refill(
      this.#status,
      this.#cards.size ? note : empty("Nothing is waiting", "Approvals and questions appear here."),
    );
    this.#updateToolbar();
    for (const [key, card] of this.#cards) if (!keys.has(key)) await card.settleFromRecord();
  }

  showError(error) {
    refill(this.#status, trouble(error));
  }

  /** J and K go to the next card and the one before. */
  moveFocus(event) {
    const step = { j: 1, k: -1 }[event.key];
    const isTyping = event.target.matches("input:not([type=checkbox]), textarea, select");
    if (!step || isTyping || event.ctrlKey || event.metaKey) return;
    const elements = [...this.#list.children];
    elements[elements.indexOf(event.target.closest(".card")) + step]?.focus();
  }

  #add(key, card) {
    if (card instanceof ApprovalCard && !me.read_only) {
      const box = h("input", { type: "checkbox", "aria-label": `Select ${card.request.id}` });
      card.header.prepend(box);
      this.#boxes.set(card, box);
    }
    card.element.append(excerpt(card.request.session_id));
    this.#cards.set(key, card);
    this.#list.append(card.element);
  }

  #selected() {
    return [...this.#boxes].filter(([, box]) => box.checked).map(([card]) => card);
  }

  #selectAll() {
    for (const box of this.#boxes.values()) box.checked = this.#all.checked;
    this.#updateToolbar();
  }

  #updateToolbar() {
    for (const [card, box] of this.#boxes) {
      if (!card.isSettled) continue;
      Object.assign(box, { checked: false, disabled: true });
      this.#boxes.delete(card);
    }
    const count = this.#selected().length;
    this.#all.checked = count > 0 && count === this.#boxes.size;
    this.#all.disabled = this.#boxes.size === 0;
    this.#approve.disabled = this.#deny.disabled = count === 0;
    refill(this.#approve, count ? `Approve ${count}…` : "Approve…");
    refill(this.#deny, count ? `Deny ${count}…` : "Deny…");
    this.#clear.disabled = ![...this.#cards.values()].some((card) => card.isSettled);
    this.#toolbar.hidden = this.#cards.size === 0 || me.read_only;
  }

  #clearSettled() {
    for (const [key, card] of this.#cards) {
      if (!card.isSettled) continue;
      card.element.remove();
      this.#cards.delete(key);
      this.#cleared.add(key);
    }
    this.#updateToolbar();
    refresh();
  }

  async #answerMany(allow) {
    const cards = this.#selected();
    if ((await signature()) === null) return;
    const what = `${allow ? "Approve" : "Deny"} ${format.plural(cards.length, "request")}`;
    const line = ({ request: { call } }) =>
      h("li", h("code", call.name), " ", format.cut(JSON.stringify(call.arguments), 200));
    const reason = await dialog({
      title: `${what}?`,
      body: h("ul.chosen", cards.map(line)),
      label: allow ? null : "Reason, which the agents will read",
      confirm: what,
      style: allow ? ".primary" : ".danger",
    });
    if (reason === null) return;
    const stood = await Promise.all(cards.map((card) => card.decide({ allow, reason })));
    const done = stood.filter(Boolean).length;
    const rest =
      done < cards.length ? ` ${cards.length - done} did not go through; their cards say why.` : "";
    toast(`${allow ? "Approved" : "Denied"} ${done}.${rest}`, { isError: Boolean(rest) });
  }
}

/** The conversation that led to a request. It is fetched when its card comes into view. */
function excerpt(sessionId) {
  const agent = h("span.muted");
  const turns = h("div.turns", { tabindex: 0, role: "group", "aria-label": "Conversation" }, loading());
  const turn = (message) =>
    h("div.turn", h("strong", SPEAKERS[message.role]), h("div", bodyOf(message, sessionId)));

  async function load() {
    try {
      const found = await get(path`api/sessions/${sessionId}/excerpt`);
      const [first, ...last] = found.messages.map(turn);
      const gap =
        found.omitted > 0 && h("p.muted.gap", `${format.plural(found.omitted, "message")} left out`);
      fill(agent, found.agent);
      const metadata = fields(found.metadata);
      fill(turns, metadata && h("div.turn", h("strong", "About"), metadata), first, gap, last);
    } catch (error) {
      fill(turns, h("p.muted", format.capital(error.message), " "), button(".link", "Try again", load));
    }
  }

  return whenSeen(h("aside.excerpt", h("header", sessionLink(sessionId), agent), turns), load);
}
