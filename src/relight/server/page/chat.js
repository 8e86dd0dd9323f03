// One conversation with the model.

import { call, events } from "./api.js";
import { byId, counted, element, number } from "./dom.js";

let history = [];
let running = null; // the AbortController of the reply that is streaming

class Reply {
  constructor() {
    this.text = element("div", "text");
    this.reasoning = element("div", "reasoning");
    this.fold = element("details", "", element("summary", "", "Reasoning"), this.reasoning);
    this.fold.hidden = true;
    this.figures = element("div", "faint figures", "Waiting for the first token");
    this.node = element("div", "assistant", this.fold, this.text, this.figures);
    this.sent = performance.now();
  }

  take({ choices: [choice], usage }) {
    const { content, reasoning } = choice?.delta ?? {};
    if (reasoning) this.reasoning.append(reasoning);
    if (content) this.text.append(content);
    this.fold.hidden = !this.reasoning.firstChild;
    this.first ??= performance.now();
    const tokens = usage.completion_tokens;
    const rate = (tokens - 1) / ((performance.now() - this.first) / 1000);
    this.wasCut ||= choice?.finish_reason === "length";
    this.figures.textContent = [
      counted(tokens, "token"),
      tokens > 1 && Number.isFinite(rate) && `${number(rate)} tokens/s`,
      `first after ${((this.first - this.sent) / 1000).toFixed(2)} s`,
      this.wasCut && "cut at the length limit",
    ].filter(Boolean).join(" · ");
  }

  end(note, className) {
    if (!this.first) this.figures.remove();
    this.node.append(element("div", className, note));
  }
}

// It scrolls along with the text, unless the reader has scrolled away.
function following(change) {
  const list = byId("messages");
  const wasAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 48;
  change();
  if (wasAtEnd) list.scrollTop = list.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function send(content) {
  const [conversation, question, reply] = [history, { role: "user", content }, new Reply()];
  byId("messages").append(element("div", "user text", content), reply.node);
  byId("messages").scrollTop = byId("messages").scrollHeight;
  setRunning(new AbortController());
  const body = {
    model: byId("model").value,
    messages: [...conversation, question],
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
  try {
    const response = await call("v1/chat/completions", { body, signal: running.signal });
    for await (const event of events(response)) following(() => reply.take(event));
  } catch (error) {
    const problem = error instanceof TypeError ? "The server can't be reached." : error.message;
    following(() => (running.signal.aborted ? reply.end("Stopped", "faint") : reply.end(problem, "bad")));
    if (!reply.first && conversation === history) byId("prompt").value ||= content;
  }
  if (reply.first) conversation.push(question, { role: "assistant", content: reply.text.textContent });
  setRunning(null);
}

export function startChat() {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    const content = byId("prompt").value;
    if (running || !content.trim()) return;
    byId("prompt").value = "";
    send(content);
  };
  byId("prompt").onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  };
  byId("stop").onclick = () => running?.abort();
  byId("clear").onclick = () => {
    running?.abort();
    history = [];
    byId("messages").replaceChildren();
    byId("prompt").focus();
  };
}
