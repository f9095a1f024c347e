// Text from the user, the model or the server only ever enters the page as a text node.

const element = (id) => document.getElementById(id);
const log = element("log");
const message = element("message");

let history = [];
let model = null;
let apiKey = null; // kept in memory only
let answering = null; // the AbortController of the answer in progress

/** Resolves to whether the user gave a key. */
function askForKey() {
  const dialog = element("login");
  element("login-reason").textContent =
    apiKey === null ? "This server needs its API key." : "The server refused that key. Try again.";
  element("key").value = dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      if (dialog.returnValue) apiKey = element("key").value;
      resolve(Boolean(dialog.returnValue));
    }, { once: true });
  });
}

async function call(path, options = {}) {
  for (;;) {
    const headers = { ...options.headers, ...(apiKey !== null && { Authorization: `Bearer ${apiKey}` }) };
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    if (response.status === 401 && (await askForKey())) continue;
    const body = await response.json().catch(() => null);
    throw failure(body?.error ?? { message: `The server answered ${response.status}.` });
  }
}

function failure({ code, message }) {
  if (code !== "context_length_exceeded") return new Error(message);
  const remedy = history.length ? "Press Clear to start again, or shorten the message" : "Shorten the message";
  return new Error(`The context is full. ${remedy}. (${message})`);
}

function showError(error) {
  // fetch reports every failure of the network as a TypeError.
  element("error").textContent =
    error instanceof TypeError ? "The server cannot be reached. Check that it is running." : error.message;
}

async function findModel() {
  model ??= (await (await call("v1/models")).json()).data[0].id;
  element("model").textContent = model;
  return model;
}

/** The objects of a stream of server-sent events. */
async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The server ended the answer early.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw failure(chunk.error);
      yield chunk;
    }
  }
}

/** Makes a change to the log, and follows its end unless the user has scrolled away from it. */
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function addBubble(role, content) {
  const bubble = Object.assign(document.createElement("article"), { className: role, ariaLabel: role });
  const text = Object.assign(document.createElement("p"), { className: "text", dir: "auto" });
  const note = Object.assign(document.createElement("p"), { className: "note" });
  const words = new Text(content);
  text.append(words);
  bubble.append(text, note);
  log.append(bubble);
  log.scrollTop = log.scrollHeight;
  return { bubble, words, note };
}

/** Streams the answer into `words`. Returns what to say beneath it. */
async function receive(messages, words, signal) {
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ model: await findModel(), messages, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  let first, last, tokens, reason;
  for await (const { choices, usage } of chunks(response)) {
    if (choices[0]?.delta.content) {
      last = performance.now();
      first ??= last;
      following(() => words.appendData(choices[0].delta.content));
    }
    reason = choices[0]?.finish_reason ?? reason;
    tokens = usage?.completion_tokens ?? tokens;
  }
  const facts = [`${tokens} ${tokens === 1 ? "token" : "tokens"}`];
  // The first token's time is the prompt's.
  if (tokens > 1 && last > first) facts.push(`${(((tokens - 1) * 1000) / (last - first)).toFixed(1)} tokens/s`);
  if (reason === "length") facts.push("cut off at the length limit");
  return facts.join(" · ");
}

function setAnswering(controller) {
  answering = controller;
  if (element("composer").contains(document.activeElement)) message.focus(); // its button is about to go
  element("send").hidden = controller !== null;
  element("stop").hidden = controller === null;
}

async function send(content) {
  const turns = history; // Clear replaces `history`, which leaves this turn out of it
  const system = element("system").value.trim() ? [{ role: "system", content: element("system").value }] : [];
  const said = { role: "user", content };
  const question = addBubble("user", content);
  const answer = addBubble("assistant", "");
  let remark = null;
  element("error").textContent = message.value = "";
  answer.bubble.ariaBusy = "true";
  setAnswering(new AbortController());
  try {
    remark = await receive([...system, ...turns, said], answer.words, answering.signal);
  } catch (error) {
    if (!answering.signal.aborted) showError(error);
    if (answer.words.length) remark = answering.signal.aborted ? "Stopped" : "Interrupted";
  }
  answer.bubble.ariaBusy = "false";
  setAnswering(null);
  if (remark !== null) {
    turns.push(said, { role: "assistant", content: answer.words.data });
    following(() => (answer.note.textContent = remark));
  } else if (turns === history) {
    // Nothing came, so the message goes back to be changed or sent again.
    question.bubble.remove();
    answer.bubble.remove();
    message.value = message.value ? `${content}\n${message.value}` : content;
  }
}

element("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!answering && message.value.trim()) send(message.value);
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  element("composer").requestSubmit();
});
element("stop").addEventListener("click", () => answering?.abort());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) answering?.abort();
});
element("clear").addEventListener("click", () => {
  answering?.abort();
  history = [];
  log.replaceChildren();
  element("error").textContent = "";
  message.focus();
});

findModel().catch(showError);
