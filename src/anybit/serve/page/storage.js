// What the browser keeps: chats in IndexedDB, which has room for images, and a few settings.

let opening;

function database() {
  return (opening ??= new Promise((resolve, reject) => {
    const request = indexedDB.open("anybit", 1);
    request.onupgradeneeded = () => request.result.createObjectStore("chats", { keyPath: "id" });
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  }));
}

// A full store shows only when the transaction ends, so that is what is waited for.
async function transact(mode, work) {
  const transaction = (await database()).transaction("chats", mode);
  const request = work(transaction.objectStore("chats"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

// crypto.randomUUID is missing over plain HTTP.
export function newId() {
  return [...crypto.getRandomValues(new Uint32Array(2))].map((each) => each.toString(36)).join("");
}

export function loadChats() {
  return transact("readonly", (store) => store.getAll());
}

export function deleteChat(chat) {
  return transact("readwrite", (store) => store.delete(chat.id));
}

const writer = newId();

// If another tab has changed the chat since this one read it, this one's becomes a chat of its own.
export function saveChat(chat) {
  return transact("readwrite", (store) => {
    const request = store.get(chat.id);
    request.onsuccess = () => {
      const stored = request.result;
      if (stored && stored.writer !== writer && stored.savedAt !== chat.savedAt) chat.id = newId();
      store.put({ ...chat, writer, savedAt: Date.now() });
    };
    return request;
  });
}

// A browser that is told to keep nothing refuses even to name its storage.
export function readSetting(name) {
  try {
    return sessionStorage.getItem(`anybit-${name}`) ?? localStorage.getItem(`anybit-${name}`) ?? "";
  } catch {
    return "";
  }
}

export function writeSetting(name, value, outlivesTab = true) {
  try {
    for (const each of [sessionStorage, localStorage]) each.removeItem(`anybit-${name}`);
    (outlivesTab ? localStorage : sessionStorage).setItem(`anybit-${name}`, value);
  } catch {
    // It is asked for again at the next visit.
  }
}
