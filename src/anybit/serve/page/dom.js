// Every node of the page is made here. A string only ever becomes a text node.

export function element(tag, properties = {}, children = []) {
  const node = document.createElement(tag);
  for (const child of children) node.append(child);
  return Object.assign(node, properties); // last, or dir="auto" rereads the text for each child
}

// Keeps the children that are unchanged, and with them the reader's selection and focus.
export function updateChildren(parent, nodes) {
  const old = [...parent.children];
  nodes.forEach((node, index) => {
    if (!old[index]) parent.append(node);
    else if (!old[index].isEqualNode(node)) old[index].replaceWith(node);
  });
  for (const extra of old.slice(nodes.length)) extra.remove();
}

export function copyButton(what, getText) {
  const button = element("button", { ariaLabel: `Copy ${what}` }, ["Copy"]);
  button.onclick = async () => {
    button.textContent = (await copy(getText())) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP from another machine, a page has no navigator.clipboard.
    const focused = document.activeElement;
    const field = element("textarea", { value: text, className: "unseen", readOnly: true });
    document.body.append(field);
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    focused.focus();
    return isCopied;
  }
}
