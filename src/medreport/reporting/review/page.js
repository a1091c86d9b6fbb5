// The page's one script: what its parts share, and then the parts.
"use strict";
const find = (selector) => document.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const { review, format } = find("#welcome").dataset;

{% include "storage.js" %}

{% include "viewer.js" %}

{% include "rating.js" %}

{% include "welcome.js" %}
