// A client of /v1/realtime. Whatever the server or the caller says is set as text, never as markup.

import { offerImages } from "./images.js";
import { openMicrophone, Speakers } from "./sound.js";
import { Timeline } from "./timeline.js";

const RETRY_MS = 2000;
const SILENCE_MS = 500;
const BLOCK_MS = 40;

const element = (id) => document.getElementById(id);
const speakers = new Speakers();
const timeline = new Timeline(document.querySelector("canvas"));
const bubbles = new Map();
let socket = null;
let closeMicrophone = null;
let sentMs = 0;
let writing = null; // the id of the response in progress
let silenced = null; // the id of one whose audio is no longer wanted

function send(type, fields = {}) {
  if (socket?.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ type, ...fields }));
}

function showStatus(state, text) {
  Object.assign(element("status"), { textContent: text }).dataset.state = state;
}

function showProblem(text) {
  Object.assign(element("problem"), { textContent: text, hidden: !text });
}

function bubble(id, role) {
  if (!bubbles.has(id)) {
    element("hint")?.remove();
    bubbles.set(id, Object.assign(document.createElement("p"), { className: role }));
    element("transcript").append(bubbles.get(id));
  }
  requestAnimationFrame(() => (element("transcript").scrollTop = element("transcript").scrollHeight));
  return bubbles.get(id);
}

function removeBubble(id) {
  bubbles.get(id)?.remove();
  bubbles.delete(id);
}

function stopAnswer() {
  const heard = speakers.silence();
  silenced = writing;
  if (heard) send("conversation.item.truncate", heard);
  else if (writing) send("response.cancel", { response_id: writing });
}

function beginTurn(ago, spoken) {
  stopAnswer();
  showProblem("");
  element("latency").textContent = "";
  timeline.begin(ago, spoken);
}

function addText({ item_id, delta }) {
  bubble(item_id, "assistant").textContent += delta;
}

const handlers = {
  "streamflow.step": (event) => timeline.step(event),
  "input_audio_buffer.speech_started"({ item_id, audio_start_ms }) {
    beginTurn((sentMs - audio_start_ms) / 1000, true);
    bubble(item_id, "user");
  },
  "input_audio_buffer.speech_stopped": ({ audio_end_ms }) => {
    timeline.endSpeech((sentMs - audio_end_ms + SILENCE_MS) / 1000);
  },
  "conversation.item.input_audio_transcription.completed"({ item_id, transcript }) {
    if (transcript) bubble(item_id, "user").textContent = transcript;
    else removeBubble(item_id);
  },
  "conversation.item.input_audio_transcription.failed": ({ error }) => showProblem(error.message),
  "conversation.item.added"({ item }) {
    if (item.content?.[0]?.type === "input_text") bubble(item.id, item.role).textContent = item.content[0].text;
  },
  "conversation.item.truncated": ({ item_id }) => send("conversation.item.retrieve", { item_id }),
  "conversation.item.retrieved"({ item }) {
    Object.assign(bubble(item.id, item.role), { textContent: item.content[0].transcript }).classList.add("cut");
  },
  "conversation.item.deleted": ({ item_id }) => removeBubble(item_id),
  "response.created": ({ response }) => (writing = response.id),
  "response.output_text.delta": addText,
  "response.output_audio_transcript.delta": addText,
  "response.output_audio.delta"({ response_id, item_id, delta }) {
    if (response_id === silenced) return;
    element("latency").textContent ||= `first audio ${Math.round(timeline.sinceQuestion * 1000)} ms after the question`;
    timeline.playback(...speakers.play(item_id, delta));
  },
  "response.done"({ response }) {
    writing = null;
    if (response.status === "failed") showProblem(response.status_details.error.message);
  },
  error({ error }) {
    if (!/^response_cancel_not_active$|_invalid_item_id$/.test(error.code)) showProblem(error.message);
  },
};

async function ask(path, body) {
  return (await request(path, body && { method: "POST", body: JSON.stringify(body) })).json();
}

async function request(path, options) {
  const headers = { Authorization: `Bearer ${element("key").value || "none"}` };
  const response = await fetch(path, { headers, ...options });
  if (!response.ok) throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
  return response;
}

async function connect() {
  try {
    const [model] = (await ask("v1/models")).data;
    offerImages(model, request, showProblem);
    element("model").textContent = model.id;
    element("login").hidden = true;
    if (!model.tasks.some((task) => ["chat", "converse", "speak", "transcribe"].includes(task))) {
      element("show-images").click();
      element("tabs").hidden = true;
      return showStatus("ready", "Ready");
    }
    const turn_detection = { type: "server_vad", silence_duration_ms: SILENCE_MS };
    const input = { turn_detection, transcription: model.tasks.includes("transcribe") ? {} : null };
    open(model, (await ask("v1/realtime/client_secrets", { session: { audio: { input } } })).value);
  } catch (error) {
    const needsKey = error.status === 401;
    [element("login").hidden, element("composer").hidden] = [!needsKey, needsKey];
    showStatus(error.status === 503 ? "waiting" : "lost", needsKey ? "Locked" : error.status === 503 ? "Waiting" : "Offline");
    showProblem(error.status && (!needsKey || element("key").value) ? error.message : "");
    if (!needsKey) setTimeout(connect, RETRY_MS);
  }
}

function open(model, secret) {
  const chosen = element("voice").value;
  const voices = model.voices.map((name) => new Option(name, name, false, name === chosen));
  element("voice").replaceChildren(new Option("default", ""), ...voices);
  element("voice-choice").hidden = !voices.length;
  element("composer").hidden = false;
  for (const part of [element("talk"), element("spoken-hint")]) part?.toggleAttribute("hidden", !model.tasks.includes("transcribe"));
  timeline.reset(model.partitions);

  const address = new URL("v1/realtime?timeline=true", location.href).href.replace(/^http/, "ws");
  socket = new WebSocket(address, ["realtime", `openai-insecure-api-key.${secret}`]);
  socket.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    handlers[event.type]?.(event);
  };
  socket.onopen = () => {
    sentMs = 0;
    chooseVoice();
    showProblem(bubbles.size ? "The connection was lost, so the model has forgotten the conversation above." : "");
    showStatus("ready", "Ready");
    element("talk").disabled = element("send").disabled = false;
  };
  socket.onclose = () => {
    writing = null;
    stopListening();
    showStatus("lost", "Offline");
    element("talk").disabled = element("send").disabled = true;
    setTimeout(connect, RETRY_MS);
  };
}

function chooseVoice() {
  send("session.update", { session: { audio: { output: { voice: element("voice").value || null } } } });
}

function sendAudio(audio, level) {
  send("input_audio_buffer.append", { audio });
  sentMs += BLOCK_MS;
  element("talk").style.setProperty("--level", Math.min(level * 3, 1));
}

function stopListening() {
  closeMicrophone?.();
  closeMicrophone = null;
  Object.assign(element("talk"), { textContent: "Talk", ariaPressed: "false" });
}

element("talk").onclick = async () => {
  speakers.wake();
  if (closeMicrophone) {
    stopListening();
    // Enough silence to end a turn that was under way.
    for (let ms = 0; ms < 2 * SILENCE_MS; ms += BLOCK_MS) sendAudio(btoa("\0".repeat(48 * BLOCK_MS)), 0);
    return showStatus("ready", "Ready");
  }
  element("talk").disabled = true;
  try {
    closeMicrophone = await openMicrophone(sendAudio);
    Object.assign(element("talk"), { textContent: "Mute", ariaPressed: "true" });
    showStatus("ready", "Listening");
  } catch (error) {
    showProblem(`The microphone cannot be used: ${error.message}.`);
  }
  element("talk").disabled = socket.readyState !== WebSocket.OPEN;
};

element("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = element("text").value.trim();
  if (!text) return;
  element("text").value = "";
  speakers.wake();
  beginTurn(0, false);
  send("conversation.item.create", { item: { type: "message", role: "user", content: [{ type: "input_text", text }] } });
  send("response.create");
};

element("login").onsubmit = (event) => {
  event.preventDefault();
  connect();
};

element("voice").onchange = chooseVoice;
element("stop").onclick = stopAnswer;
setInterval(() => (element("stop").disabled = !(writing || speakers.busy)), 100);
connect();
