from fastapi import APIRouter, FastAPI
from work import work_in_loop

app = FastAPI()
router = APIRouter()


@router.get("/{kind}")
async def resize(kind: str):
    return await work_in_loop(kind)


app.include_router(router, prefix="/resize")
