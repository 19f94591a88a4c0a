// An approval or a question, as a card with the means to answer it.
//
// A card that is answered keeps its place and its size. Otherwise the next one would slide under the
// pointer, and a second click would approve what nobody had read.

import { me, signature } from "./account.js";
import { get, path, post } from "./api.js";
import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { schemaForm } from "./schema-form.js";
import { button, fields, prose, since, submitOnControlEnter, textOf } from "./widgets.js";

const OUTCOMES = {
  allowed: ["completed", "Approved"],
  denied: ["failed", "Denied"],
  signalled: ["completed", "Answered"],
  expired: ["cancelled", "Expired"],
};

/** Its element has a "settled" event, which bubbles, once it has an answer. */
class Card {
  isSettled = false;
  #isSending = false;

  constructor(request, title, ...body) {
    this.request = request;
    this.header = h("header", h("h2", title), times(request));
    this.footer = h("footer");
    this.complaint = h("p.complaint", { role: "alert" });
    this.main = h("div.request", this.header, body, this.footer, this.complaint);
    this.element = h("article.panel.card", { tabindex: -1 }, this.main);
  }

  /** It no longer waits. Find out who answered it. */
  async settleFromRecord() {
    if (this.isSettled || this.#isSending) return;
    const answers = await get(path`api/sessions/${this.request.session_id}/answers`).catch((error) => {
      if (error.status !== 404) throw error;
      return [];
    });
    const answer = answers.find((each) => this.isAnsweredBy(each));
    if (answer) return this.#settle(answer);
    if (!(await this.#mayStillWait())) this.#settle(null);
  }

  /** Resolves to whether this answer is the one that stands. */
  async send(address, body) {
    if (this.isSettled || this.#isSending) return false;
    const by = await signature();
    if (by === null) return false;
    this.#isSending = true;
    this.footer.ariaBusy = true;
    fill(this.complaint);
    try {
      this.#settle(await post(address, { ...body, by }));
      return true;
    } catch (error) {
      if (error.problem.answer) this.#settle(error.problem.answer, "Your answer came second. ");
      else fill(this.complaint, format.capital(error.message));
      return false;
    } finally {
      this.#isSending = false;
      this.footer.ariaBusy = false;
    }
  }

  /** A session that is running or suspended does not list what it still waits for. */
  async #mayStillWait() {
    const session = await get(path`api/sessions/${this.request.session_id}`).catch((error) => {
      if (error.status !== 404) throw error;
    });
    const isListed = session?.waits.some((wait) => wait.since === this.request.since);
    return isListed || ["running", "suspended"].includes(session?.status);
  }

  #settle(answer, preface = null) {
    if (this.isSettled) return;
    this.isSettled = true;
    fill(this.complaint);
    if (this.footer.contains(document.activeElement)) this.element.focus({ preventScroll: true });
    this.footer.style.minHeight = `${this.footer.offsetHeight}px`;
    fill(this.footer, verdict(answer, preface));
    this.element.classList.add("settled");
    this.element.dispatchEvent(new Event("settled", { bubbles: true }));
  }
}

export class ApprovalCard extends Card {
  static keyOf = (approval) => `approval ${approval.id}`;

  constructor(approval) {
    const { call, reason } = approval;
    const given = fields(call.arguments) ?? h("p.muted", "It has no arguments.");
    super(approval, h("code", call.name), reason ? prose(reason, "div.reason") : null, given);
    this.#offerChoices();
  }

  isAnsweredBy(answer) {
    return answer.name === this.request.id && answer.outcome !== "signalled";
  }

  decide(decision) {
    return this.send(path`api/approvals/${this.request.id}`, decision);
  }

  #offerChoices() {
    if (me.read_only) return fill(this.footer, h("p.muted", "It waits for someone who may answer."));
    const canEdit =
      Object.keys({ ...this.request.schema.properties, ...this.request.call.arguments }).length > 0;
    const choices = [
      button(".primary", "Approve", () => this.decide({ allow: true })),
      button("", "Deny…", () => this.#askForReason()),
      canEdit && button("", "Edit…", () => this.#edit()),
    ];
    fill(this.footer, h("div.actions", choices));
  }

  #askForReason() {
    const reason = h("input");
    const field = h("label.field", h("span", "Reason, which the agent will read"), reason);
    this.#showForm(field, h("button.danger", "Deny"), () => ({ allow: false, reason: reason.value }));
  }

  #edit() {
    const form = schemaForm(this.request.schema, this.request.call.arguments);
    const submit = h("button.primary", "Approve as edited");
    this.#showForm(form.elements, submit, () => ({ allow: true, arguments: form.read() }));
  }

  #showForm(controls, submitButton, readDecision) {
    const onsubmit = (event) => {
      event.preventDefault();
      try {
        this.decide(readDecision());
      } catch (error) {
        fill(this.complaint, error.message);
      }
    };
    const goBack = () => {
      fill(this.complaint);
      this.#offerChoices();
      this.element.focus({ preventScroll: true });
    };
    const onkeydown = (event) => (event.key === "Escape" ? goBack() : submitOnControlEnter(event));
    const actions = h("div.actions", submitButton, button("", "Go back", goBack));
    fill(this.footer, h("form", { onsubmit, onkeydown }, controls, actions));
    this.footer.querySelector("input, select, textarea").focus();
  }
}

export class QuestionCard extends Card {
  static keyOf = (wait) => JSON.stringify([wait.session_id, wait.name, wait.since]);

  constructor(wait) {
    super(wait, "Question", prose(wait.prompt, "div.prose.question"));
    const text = h("textarea", {
      rows: 1,
      required: true,
      placeholder: "Your answer",
      "aria-label": "Your answer",
    });
    const onsubmit = (event) => {
      event.preventDefault();
      const address = path`api/sessions/${wait.session_id}/questions/${wait.name}`;
      this.send(address, { value: text.value, since: wait.since });
    };
    const form = h(
      "form.inline",
      { onsubmit, onkeydown: submitOnControlEnter },
      text,
      h("button.primary", "Answer"),
    );
    fill(this.footer, me.read_only ? h("p.muted", "It waits for someone who may answer.") : form);
  }

  isAnsweredBy(answer) {
    return (
      answer.outcome === "signalled" && answer.name === this.request.name && answer.at >= this.request.since
    );
  }
}

function times({ since: asked, until }) {
  return h("p.muted", asked && ["asked ", since(asked)], until && [" · expires ", since(until)]);
}

function verdict(answer, preface) {
  if (!answer) return h("p.verdict", { "data-status": "cancelled" }, "It no longer waits for an answer.");
  const [status, word] = OUTCOMES[answer.outcome];
  const given = answer.outcome === "signalled" ? textOf(answer.value) : answer.reason;
  return h(
    "div.verdict",
    { "data-status": preface ? "waiting" : status, role: "status" },
    h(
      "p",
      preface,
      h("strong", word),
      answer.by && ` by ${answer.by}`,
      answer.at && ` at ${format.clock(answer.at)}`,
      given ? `: ${given}` : null,
    ),
    answer.arguments && [h("p", "With these arguments:"), fields(answer.arguments)],
  );
}
