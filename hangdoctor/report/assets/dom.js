"use strict";
// Building blocks. A string only ever becomes a text node or an attribute's value, never markup.

const report = JSON.parse(document.getElementById("data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

function el(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function prose(text) {
  return text.split(/(?<!`)`([^`]+)`(?!`)/).map((part, at) => (at % 2 ? el("code", {}, part) : part));
}

function sentence(text) {
  return text[0].toUpperCase() + text.slice(1);
}

function list(texts) {
  return texts.length > 0 && el("ul", {}, texts.map((text) => el("li", {}, prose(text))));
}

function leftOut(count, noun, advice) {
  return count > 0 && el("p", { class: "faint" }, prose(`${count.toLocaleString("en")} more ${noun} ${advice}.`));
}

function sourceBlock(caption, lines, marked, sign = ">") {
  const row = (number, text, classes) =>
    el("span", { class: classes }, el("span", { class: "number" }, number), text, "\n");
  const rows = lines.map(([number, text], at) => [
    at > 0 && number > lines[at - 1][0] + 1 && row(":", "", "line"),
    number === marked ? row(`${sign} ${number}`, text, "line marked") : row(`${number}`, text, "line"),
  ]);
  return el("figure", { class: "source" }, el("figcaption", { class: "mono" }, caption), el("pre", {}, rows));
}
