// The page's state, and what each control does to it.

import { newAnswer, newChat, titleOf, writeAnswer } from "./chat.js";
import { element } from "./dom.js";
import { readImage } from "./images.js";
import { AnswerView, questionView } from "./messages.js";
import { KeyError, chatModels } from "./server.js";
import { deleteChat, loadChats, readSetting, saveChat, writeSetting } from "./storage.js";

const SAVE_MILLISECONDS = 3000; // while an answer is being written
const MOST_IMAGES = 32;
const $ = (id) => document.getElementById(id);

let key = readSetting("key");
let models = [];
let chats = [];
let chat = newChat(readSetting("model"), ""); // the one that is shown
let attached = [];
let writing = null; // the chat that is being answered, and the means to stop that
let lastView = null;
const unsaved = new Set();

function chosenModel() {
  return models.find((each) => each.id === $("model").value);
}

function notify(text) {
  Object.assign($("notice"), { textContent: text, hidden: !text });
}

// Models and the key

async function loadModels() {
  try {
    models = await chatModels(key);
    $("key-dialog").close();
    notify(models.length ? "" : "This server has no model that chats. Add one with `anybit pull`.");
  } catch (error) {
    if (error instanceof KeyError) askForKey(key ? "The server refused that key." : "");
    else notify(error.message);
  }
  // A phone has no room for the owner, which is shown only to tell two models apart.
  const short = (id) => id.split("/").at(-1);
  const label = (id) => (models.some((m) => m.id !== id && short(m.id) === short(id)) ? id : short(id));
  $("model").replaceChildren(...models.map(({ id }) => new Option(label(id), id)));
  $("open-key").hidden &&= !key;
  showModel();
}

function showModel() {
  const usual = models.find((each) => each.loaded) ?? models[0];
  $("model").value = (models.find((each) => each.id === chat.model) ?? usual)?.id ?? "";
  $("attach").hidden = !chosenModel()?.vision;
}

function askForKey(problem) {
  $("open-key").hidden = false;
  $("key-problem").textContent = problem;
  $("key").value = key;
  if (!$("key-dialog").open) $("key-dialog").showModal();
  $("key").select();
}

$("open-key").onclick = () => askForKey("");
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  writeSetting("key", key, $("remember").checked);
  loadModels();
};
$("model").onchange = () => {
  chat.model = $("model").value;
  writeSetting("model", chat.model);
  notify("");
  showModel();
};

// The list of chats

async function save(changed) {
  if (!chats.includes(changed)) return; // it is empty, or was deleted
  try {
    await saveChat(changed);
    unsaved.delete(changed);
  } catch {
    unsaved.add(changed);
  }
  showSaved();
}

function showSaved() {
  $("unsaved").hidden = !unsaved.size;
  history.replaceState(null, "", chats.includes(chat) ? `#${chat.id}` : location.pathname);
}

async function remove(doomed) {
  if (!confirm(`Delete “${titleOf(doomed)}”?`)) return;
  if (writing?.chat === doomed) writing.stopper.abort();
  chats = chats.filter((each) => each !== doomed);
  unsaved.delete(doomed);
  if (doomed === chat) showChat(newChat(chat.model, chat.system));
  showList();
  $("new-chat").focus();
  await deleteChat(doomed).catch(() => notify("This browser could not delete its saved copy."));
  for (const each of [...unsaved]) await save(each);
  showSaved();
}

function showList() {
  chats.sort((a, b) => b.changedAt - a.changedAt);
  const row = (each) => {
    const title = titleOf(each);
    const opening = { ariaCurrent: String(each === chat), onclick: () => openChat(each) };
    const deleting = { ariaLabel: `Delete ${title}`, onclick: () => remove(each) };
    return element("li", {}, [
      element("button", { className: "title", dir: "auto", ...opening }, [title]),
      element("button", { className: "delete", ...deleting }, ["×"]),
    ]);
  };
  $("chats").replaceChildren(...chats.map(row));
}

function showDrawer(isOpen) {
  document.body.classList.toggle("has-drawer", isOpen);
  $("open-drawer").ariaExpanded = String(isOpen);
  $(isOpen ? "new-chat" : "prompt").focus();
}

function openChat(chosen) {
  showChat(chosen);
  showDrawer(false);
}

$("new-chat").onclick = () => openChat(newChat(chat.model, chat.system));
$("open-drawer").onclick = () => showDrawer(true);
$("shade").onclick = () => showDrawer(false);
$("download").onclick = () => {
  const file = new Blob([JSON.stringify([...unsaved], null, 2)], { type: "application/json" });
  element("a", { href: URL.createObjectURL(file), download: "chats.json" }).click();
};

// The chat that is shown

function showChat(chosen) {
  chat = chosen;
  const views = chat.messages.map((message, index) => {
    if (message.role === "user") return questionView(message);
    const isLast = index === chat.messages.length - 1;
    lastView = new AnswerView(message, isLast ? retry : null);
    lastView.update(isLast && writing?.chat === chat);
    return lastView.node;
  });
  $("messages").replaceChildren(...views);
  $("scroller").scrollTop = $("scroller").scrollHeight;
  $("system").value = chat.system;
  $("open-system").classList.toggle("is-set", Boolean(chat.system.trim()));
  showModel();
  showList();
  showSaved();
}

// It follows the answer down, unless the reader has scrolled up.
function showAnswer(answered) {
  if (answered !== chat) return;
  const scroller = $("scroller");
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
  lastView.update(writing?.chat === chat);
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

$("open-system").onclick = () => {
  const isOpen = !$("system-panel").toggleAttribute("hidden");
  $("open-system").ariaExpanded = String(isOpen);
  if (isOpen) $("system").focus();
};
$("system").oninput = () => {
  chat.system = $("system").value;
  $("open-system").classList.toggle("is-set", Boolean(chat.system.trim()));
};
$("system").onchange = () => save(chat);

// Asking and answering

async function send() {
  if (!models.length) await loadModels();
  const [text, model] = [$("prompt").value.trimEnd(), chosenModel()];
  if (writing || !model || !(text || attached.length)) return;
  if (attached.length && !model.vision) return notify(`${model.id} cannot see images.`);
  chat.messages.push({ role: "user", text, images: attached });
  if (!chats.includes(chat)) chats.push(chat);
  $("prompt").value = "";
  fitPrompt();
  showAttached([]);
  await answer(chat, model);
}

async function retry() {
  if (writing || !chosenModel()) return;
  chat.messages.pop();
  await answer(chat, chosenModel());
}

async function answer(answered, model) {
  const [message, stopper] = [newAnswer(model.id), new AbortController()];
  const isBlind = !model.vision && answered.messages.some((each) => each.images?.length);
  notify(isBlind ? `${model.id} cannot see, so it gets this chat without its images.` : "");
  Object.assign(answered, { model: model.id, changedAt: Date.now() }).messages.push(message);
  writing = { chat: answered, stopper };
  $("send").textContent = "Stop";
  showChat(answered);
  $("prompt").focus();
  save(answered);
  const saving = setInterval(save, SAVE_MILLISECONDS, answered);
  let frame = 0;
  const draw = () => {
    frame = 0;
    showAnswer(answered);
  };
  try {
    await writeAnswer(answered, model, key, stopper.signal, () => (frame ||= requestAnimationFrame(draw)));
  } catch (error) {
    message.error = error.message;
    if (error instanceof KeyError) askForKey(error.message);
  }
  clearInterval(saving);
  await save(answered);
  writing = null;
  $("send").textContent = "Send";
  $("spoken").textContent = message.error || message.text;
  showAnswer(answered);
}

function fitPrompt() {
  $("prompt").style.height = "auto";
  $("prompt").style.height = `${$("prompt").scrollHeight + 1}px`;
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (writing) writing.stopper.abort();
  else send();
};
$("prompt").oninput = fitPrompt;
$("prompt").onkeydown = (event) => {
  // Enter also ends an input method's word, and a phone has no Shift-Enter.
  const isComposing = event.isComposing || event.keyCode === 229;
  const isPhone = matchMedia("(pointer: coarse) and (hover: none)").matches;
  if (event.key !== "Enter" || event.shiftKey || isComposing || isPhone) return;
  event.preventDefault();
  send();
};
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  if (document.body.classList.contains("has-drawer")) showDrawer(false);
  else writing?.stopper.abort();
});
addEventListener("beforeunload", (event) => {
  if (unsaved.size || writing) event.preventDefault();
});

// Images

async function attach(files) {
  if (!chosenModel()?.vision) return notify("This model cannot see images.");
  notify("");
  for (const file of files) {
    if (attached.length === MOST_IMAGES) return notify(`The limit is ${MOST_IMAGES} images.`);
    await readImage(file).then(
      (image) => showAttached([...attached, image]),
      (error) => notify(error.message),
    );
  }
}

function showAttached(images) {
  attached = images;
  const item = (src, index) => {
    const onclick = () => {
      showAttached(attached.toSpliced(index, 1));
      $("prompt").focus();
    };
    return element("li", {}, [
      element("img", { src, alt: `Image ${index + 1}` }),
      element("button", { type: "button", ariaLabel: `Remove image ${index + 1}`, onclick }, ["×"]),
    ]);
  };
  $("attached").replaceChildren(...images.map(item));
}

$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach([...$("files").files]);
  $("files").value = "";
};
$("prompt").onpaste = (event) => {
  // Text from a spreadsheet or a word processor comes with a picture of itself.
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
};
for (const name of ["dragover", "drop"]) {
  addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (name === "drop") attach([...event.dataTransfer.files]);
  });
}

const wanted = location.hash.slice(1);
chats.push(...(await loadChats().catch(() => []))); // the first save will say that it cannot
showChat(chats.find((each) => each.id === wanted) ?? chat);
await loadModels();
