from base64 import b64encode

from tests.support.providers.limits import png

HELLO = [{"role": "user", "content": "I am Ada."}, {"role": "assistant", "content": "Hello."}]


def test_a_job_takes_a_history_and_images_and_its_messages_can_be_sent_back(bakery):
    def messages(**fields):
        bakery.wait_for(id := bakery.submit("{{prompt}}", **fields), "result")
        return bakery.send("GET", f"/jobs/{id}?messages=true")["result"]["messages"]

    first = messages(history=HELLO, prompt=["Look.", {"data": b64encode(png()).decode()}])
    second = messages(history=first)

    assert (len(first), len(second)) == (4, 6)
    text, image = second[2]["parts"][0]["content"]
    assert (text, image["data"]) == ("Look.", first[2]["parts"][0]["content"][1]["data"])


def test_a_link_in_a_history_and_a_bad_image_are_refused(bakery):
    def refusal(**fields):
        body = {"prompt": "Go.", "model": {"steps": [["Hi."]]}} | fields
        response = bakery.http.post("/v1/jobs", json=body)
        assert response.is_client_error
        return response.json()["detail"]

    link = {"type": "image_url", "image_url": {"url": "https://files.example/a.png"}}
    assert "history[0]" in refusal(history=[{"role": "user", "content": [link]}])
    assert "not base64" in refusal(prompt=[{"data": "photo.png"}])
